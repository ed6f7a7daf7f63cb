//! The format that `scan` writes and `load` reads: on each line a key, a tab and a value, escaped.

use std::fmt;
use std::io::{self, BufRead, Read};

use crate::escape::{BadEscape, Escaped, unescape};
use crate::limits::{self, MAX_KEY_BYTES, MAX_VALUE_BYTES, SizeError};
use crate::proto::Entry;

const BYTE_ORDER_MARK: char = '\u{feff}';
/// Every byte as `\xNN`, with room for a byte order mark, the tab and the line's end.
const MAX_LINE_BYTES: usize = 4 * (MAX_KEY_BYTES + MAX_VALUE_BYTES) + 6;

/// Displays a key and a value as a line, without its end.
pub(crate) struct Line<'a>(pub(crate) &'a [u8], pub(crate) &'a [u8]);

impl fmt::Display for Line<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\t{}", Key(self.0), Escaped(self.1))
    }
}

/// Displays a key, with a space or a quote at either end escaped too. Raw, those are more often
/// a spreadsheet's or an editor's than the key's, so they are refused.
pub(crate) struct Key<'a>(pub(crate) &'a [u8]);

fn is_padding(byte: &u8) -> bool {
    matches!(byte, b' ' | b'"')
}

impl fmt::Display for Key<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut key = self.0;
        if let Some((first, rest)) = key.split_first().filter(|(first, _)| is_padding(first)) {
            write!(f, r"\x{first:02x}")?;
            key = rest;
        }
        match key.split_last().filter(|(last, _)| is_padding(last)) {
            Some((last, rest)) => write!(f, r"{}\x{last:02x}", Escaped(rest)),
            None => Escaped(key).fmt(f),
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("line {number}: {cause}")]
pub(crate) struct BadLine {
    number: u64,
    cause: Cause,
}

#[derive(Debug, thiserror::Error)]
enum Cause {
    #[error(transparent)]
    Unreadable(#[from] io::Error),
    #[error(r"it is not UTF-8; save the file as UTF-8, or write such bytes as \xNN")]
    NotUtf8,
    #[error("there is no tab between the key and the value")]
    NoTab,
    #[error(r"there is more than one tab; write a tab inside a key or a value as \t")]
    ManyTabs,
    #[error(r"the key starts or ends with a space or a quote; remove it, or write \x20 or \x22")]
    PaddedKey,
    #[error("there is a control character; write it as {}", Escaped(.0.as_bytes()))]
    Control(String),
    #[error(transparent)]
    Escape(#[from] BadEscape),
    #[error(transparent)]
    Size(#[from] SizeError),
}

pub(crate) struct LineReader<R> {
    source: R,
    line: Vec<u8>,
    number: u64,
}

impl<R: BufRead> LineReader<R> {
    pub(crate) fn new(source: R) -> Self {
        Self { source, line: Vec::new(), number: 0 }
    }

    /// The entry on the next line that is not blank, or `None` at the end.
    pub(crate) fn next_entry(&mut self) -> Result<Option<Entry>, BadLine> {
        self.read().map_err(|cause| BadLine { number: self.number, cause })
    }

    fn read(&mut self) -> Result<Option<Entry>, Cause> {
        loop {
            self.number += 1;
            self.line.clear();
            let mut bounded = self.source.by_ref().take(MAX_LINE_BYTES as u64 + 1);
            match bounded.read_until(b'\n', &mut self.line)? {
                0 => return Ok(None),
                1..=MAX_LINE_BYTES => {}
                _ => return Err(SizeError::LongValue.into()),
            }
            let text = str::from_utf8(&self.line).map_err(|_| Cause::NotUtf8)?;
            // On any line, since files may have been joined. `scan` escapes all three.
            let text = text.trim_start_matches(BYTE_ORDER_MARK).trim_end_matches(['\n', '\r']);
            if !text.trim_ascii().is_empty() {
                return parse(text).map(Some);
            }
        }
    }
}

fn parse(line: &str) -> Result<Entry, Cause> {
    if let Some(control) = line.matches(|c: char| c.is_ascii_control() && c != '\t').next() {
        return Err(Cause::Control(control.into()));
    }
    let (key, value) = line.split_once('\t').ok_or(Cause::NoTab)?;
    if value.contains('\t') {
        return Err(Cause::ManyTabs);
    }
    if [key.as_bytes().first(), key.as_bytes().last()].into_iter().flatten().any(is_padding) {
        return Err(Cause::PaddedKey);
    }
    let (key, value) = (unescape(key)?, unescape(value)?);
    limits::check_key(&key)?;
    limits::check_value(&value)?;
    Ok(Entry { key: key.into(), value: value.into() })
}
