//! Writes results and messages. Nothing here lets a control character reach a terminal.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::Path;

use crate::escape::{Escaped, is_unsafe};
use crate::failure::Failure;

/// Tells the user something, on standard error. It may quote a file or the server.
pub(crate) fn note(message: impl Display) {
    let mut line = String::from("kv: ");
    for c in message.to_string().chars() {
        if is_unsafe(c) { line.extend(c.escape_default()) } else { line.push(c) }
    }
    line.push('\n');
    // There is nowhere left to report a failure.
    let _ = io::stderr().write_all(line.as_bytes());
}

/// Prints lines that are already escaped, and flushes them.
pub(crate) fn lines(lines: impl IntoIterator<Item = impl Display>) -> Result<(), Failure> {
    let mut out = BufWriter::new(io::stdout().lock());
    let written = lines.into_iter().try_for_each(|line| writeln!(out, "{line}"));
    written.and_then(|()| out.flush()).map_err(|error| unwritable("standard output", &error))
}

/// Writes a value to a file, or else to standard output.
pub(crate) fn value(value: &[u8], path: Option<&Path>) -> Result<(), Failure> {
    match path.filter(|&path| path != Path::new("-")) {
        None => write_value(value, io::stdout().lock())
            .map_err(|error| unwritable("standard output", &error)),
        Some(path) => File::create(path)
            .and_then(|file| write_value(value, file))
            .map_err(|error| unwritable(path.display(), &error)),
    }
}

fn write_value(value: &[u8], out: impl Write + IsTerminal) -> io::Result<()> {
    let is_terminal = out.is_terminal();
    let mut out = BufWriter::new(out);
    if is_terminal {
        writeln!(out, "{}", Escaped(value))?;
    } else {
        out.write_all(value)?;
    }
    out.flush()
}

fn unwritable(name: impl Display, error: &io::Error) -> Failure {
    match error.kind() {
        io::ErrorKind::BrokenPipe => Failure::PipeClosed,
        _ => Failure::Failed(format!("cannot write to {name}: {error}")),
    }
}
