fn main() -> std::process::ExitCode {
    anfora_cli::run(std::env::args_os()).into()
}
