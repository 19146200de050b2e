//! Gives the command on Windows the stack that it has elsewhere. A deeply nested model overflows the default of 1 MB.

const STACK_BYTES: usize = 8 << 20;

fn main() {
    let target = |part| std::env::var(format!("CARGO_CFG_TARGET_{part}")).unwrap_or_default();
    if target("OS") == "windows" {
        let option = if target("ENV") == "msvc" { "/STACK:" } else { "-Wl,--stack," };
        println!("cargo::rustc-link-arg-bins={option}{STACK_BYTES}");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
