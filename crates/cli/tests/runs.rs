//! What `anfora train` asks of the system, which differs between systems: locks, renames, signals, paths and stacks.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

const MODEL: &str =
    "weight w: f32[2, 2] = normal(0, 1);\r\nfn main(x: f32[n, 2]) {\r\n  tanh(x @ w)\r\n}\r\n";
const TABLE: &str = "a,b,label\r\n0.5,1,thé\r\n-1,2,café\r\n3,0,thé\r\n";
const ENDLESS: &str = "--steps 100000000 --out run";

/// A folder with the model and the table, as an editor on Windows leaves them.
struct Folder(tempfile::TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(tempfile::Builder::new().prefix("données 数据 ").tempdir().unwrap());
        fs::write(folder.path("m.anf"), format!("\u{feff}{MODEL}")).unwrap();
        fs::write(folder.path("data.csv"), format!("\u{feff}{TABLE}")).unwrap();
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn start(&self, options: &str) -> Run {
        let mut command = Command::new(env!("CARGO_BIN_EXE_anfora"));
        command.arg("train").arg(self.path("m.anf")).args(["--data", "data.csv"]).args(options.split(' '));
        #[cfg(windows)]
        std::os::windows::process::CommandExt::creation_flags(
            &mut command,
            windows::CREATE_NEW_PROCESS_GROUP,
        );
        Run(command.current_dir(&self.0).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap())
    }

    fn train(&self, options: &str, code: i32) -> String {
        self.start(options).finish(code)
    }

    fn steps(&self) -> usize {
        fs::read_to_string(self.path("run/metrics.jsonl")).map_or(0, |text| text.lines().count())
    }

    fn wait_for_steps(&self, run: &mut Run, count: usize) {
        while self.steps() < count {
            assert!(run.0.try_wait().unwrap().is_none(), "{}", run.output().1);
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    fn files(&self, name: &str) -> BTreeMap<OsString, Vec<u8>> {
        let entries = fs::read_dir(self.path(name)).unwrap().map(Result::unwrap);
        entries.map(|entry| (entry.file_name(), fs::read(entry.path()).unwrap())).collect()
    }

    fn check_that_it_resumes(&self) {
        let steps = self.steps() + 5;
        assert!(self.train(&format!("--steps {steps} --out run --resume"), 0).contains("resuming after"));
        self.train(&format!("--steps {steps} --out unbroken"), 0);
        assert!(self.files("run") == self.files("unbroken"));
    }
}

/// It is killed when it is dropped.
struct Run(Child);

impl Run {
    fn output(&mut self) -> (Option<i32>, String) {
        let printed = std::io::read_to_string(self.0.stdout.as_mut().unwrap()).unwrap();
        let errors = std::io::read_to_string(self.0.stderr.as_mut().unwrap()).unwrap();
        (self.0.wait().unwrap().code(), printed + &errors)
    }

    fn finish(mut self, code: i32) -> String {
        let (found, printed) = self.output();
        assert_eq!(found, Some(code), "{printed}");
        printed
    }

    /// Sends SIGTERM, and gives its number.
    #[cfg(unix)]
    fn ask_to_stop(&self) -> i32 {
        assert!(
            Command::new("sh").arg("-c").arg(format!("kill {}", self.0.id())).status().unwrap().success()
        );
        15
    }

    /// Sends Ctrl-Break, and gives the number of `SIGBREAK`.
    #[cfg(windows)]
    fn ask_to_stop(&self) -> i32 {
        assert_ne!(windows::GenerateConsoleCtrlEvent(windows::CTRL_BREAK_EVENT, self.0.id()), 0);
        21
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

#[cfg(windows)]
#[allow(unsafe_code)] // Declares a function of the system that takes only numbers.
mod windows {
    pub const CREATE_NEW_PROCESS_GROUP: u32 = 0x200;
    pub const CTRL_BREAK_EVENT: u32 = 1;

    unsafe extern "system" {
        pub safe fn GenerateConsoleCtrlEvent(event: u32, group: u32) -> i32;
    }
}

#[test]
fn a_run_holds_its_folder_until_it_is_killed() {
    let folder = Folder::new();
    let mut run = folder.start(&format!("{ENDLESS} --checkpoint-every 1"));
    folder.wait_for_steps(&mut run, 5);
    for _ in 0..2 {
        assert!(folder.train("--out run --overwrite", 1).contains("another run is using it"));
    }
    drop(run);
    folder.check_that_it_resumes();
}

#[test]
fn a_signal_saves_and_stops() {
    let folder = Folder::new();
    let mut run = folder.start(ENDLESS);
    folder.wait_for_steps(&mut run, 5);
    let signal = run.ask_to_stop();
    assert!(run.finish(128 + signal).contains(&format!("stopped and saved after step {};", folder.steps())));
    folder.check_that_it_resumes();
}

#[test]
fn a_run_is_replaced_while_its_files_are_being_read() {
    let folder = Folder::new();
    folder.train("--steps 3 --out run", 0);
    let mut options = fs::File::options();
    // As Python and the C library open files: others may read and write them, but not remove them.
    #[cfg(windows)]
    std::os::windows::fs::OpenOptionsExt::share_mode(&mut options, 3);
    let readers = ["run/weights.safetensors", "run/metrics.jsonl"]
        .map(|name| options.read(true).open(folder.path(name)).unwrap());
    let mut run = folder.start("--steps 7 --out run --overwrite");
    while run.0.try_wait().unwrap().is_none() && !folder.path("run/checkpoint.new.safetensors").exists() {
        std::thread::sleep(Duration::from_millis(2));
    }
    for reader in readers {
        std::thread::sleep(Duration::from_millis(300));
        drop(reader);
    }
    run.finish(0);
    folder.train("--steps 7 --out fresh", 0);
    assert!(folder.files("run") == folder.files("fresh"));
}

#[test]
fn the_folder_may_be_the_current_one_or_have_a_long_path() {
    let folder = Folder::new();
    let long = vec!["é".repeat(60); 5].join("/");
    for out in [".", &long] {
        folder.train(&format!("--steps 2 --out {out}"), 0);
        assert!(
            folder.train(&format!("--steps 4 --out {out} --resume"), 0).contains("resuming after step 2")
        );
        let read = |name| fs::read(folder.path(out).join(name)).unwrap();
        assert_eq!(read("classes.json"), "[\"café\",\"thé\"]\n".as_bytes());
        let checkpoint = String::from_utf8_lossy(&read("checkpoint.safetensors")).into_owned();
        assert!(checkpoint.contains("m.anf:3:") && !checkpoint.contains("données"));
    }
}

#[test]
fn a_model_may_nest_as_deep_as_the_parser_allows() {
    let folder = Folder::new();
    for (open, close, depth) in [("tanh(", ")", 190), ("if(sum(x) > 0, fn() { ", " }, fn() { x })", 45)] {
        let body = format!("{}x @ w{}", open.repeat(depth), close.repeat(depth));
        fs::write(folder.path("m.anf"), MODEL.replace("tanh(x @ w)", &body)).unwrap();
        folder.train("--steps 1 --out run --overwrite", 0);
    }
}
