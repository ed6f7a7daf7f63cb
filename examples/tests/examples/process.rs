//! Starts examples, and makes sure that none outlives its test.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Output, Stdio};

pub(crate) fn example(name: &str) -> Command {
    // This test is in `deps`, which lies beside `examples`.
    let test = std::env::current_exe().unwrap();
    let path = test.ancestors().nth(2).unwrap().join("examples").join(name);
    assert!(path.exists(), "{} is missing: run `cargo build --examples`", path.display());
    let mut command = Command::new(path);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// The standard output of a run that must have succeeded quietly.
#[track_caller]
pub(crate) fn succeeded(output: Output) -> Vec<u8> {
    assert_eq!((output.status.code(), &*String::from_utf8_lossy(&output.stderr)), (Some(0), ""));
    output.stdout
}

#[track_caller]
pub(crate) fn printed(output: Output) -> String {
    String::from_utf8(succeeded(output)).unwrap()
}

#[track_caller]
pub(crate) fn assert_failed(output: Output, code: i32, cause: &str) {
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(message.contains(cause), "{cause:?} is not in {message:?}");
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(code), &b""[..]), "{message}");
}

/// Reads a byte at a time, so that what follows the line stays in the pipe.
fn read_line(pipe: &mut Option<impl Read>) -> String {
    let mut line = String::new();
    BufReader::with_capacity(1, pipe.as_mut().unwrap()).read_line(&mut line).unwrap();
    line.trim_end_matches('\n').into()
}

/// A process that is killed when this is dropped.
pub(crate) struct Running(pub(crate) Child);

impl Running {
    pub(crate) fn start(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }

    /// Starts a server, and returns it with its address.
    pub(crate) fn listening(command: &mut Command) -> (Self, String) {
        let mut server = Self::start(command.stderr(Stdio::inherit()));
        let address = server.line().strip_prefix("listening on ").unwrap().to_owned();
        (server, address)
    }

    pub(crate) fn line(&mut self) -> String {
        read_line(&mut self.0.stdout)
    }

    pub(crate) fn message(&mut self) -> String {
        read_line(&mut self.0.stderr)
    }

    pub(crate) fn exit_code(&mut self) -> Option<i32> {
        self.0.wait().unwrap().code()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
