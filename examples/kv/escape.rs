//! Any bytes as text that fits on one line and is safe on a terminal, and back.

use std::fmt;

/// Displays bytes with the escapes `\\`, `\t`, `\n`, `\r` and `\xNN`.
pub(crate) struct Escaped<'a>(pub(crate) &'a [u8]);

/// Whether a character steers a terminal, ends a line, reorders text or is a byte order mark.
pub(crate) fn is_unsafe(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{feff}')
}

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for chunk in self.0.utf8_chunks() {
            let (text, mut written) = (chunk.valid(), 0);
            for (at, special) in text.match_indices(|c| c == '\\' || is_unsafe(c)) {
                write!(f, "{}{}", &text[written..at], special.as_bytes().escape_ascii())?;
                written = at + special.len();
            }
            write!(f, "{}{}", &text[written..], chunk.invalid().escape_ascii())?;
        }
        Ok(())
    }
}

#[derive(Debug, thiserror::Error)]
#[error(r"\{0} is not an escape; those are \t, \n, \r, \xNN, and \\ for a backslash")]
pub(crate) struct BadEscape(String);

pub(crate) fn unescape(mut text: &str) -> Result<Vec<u8>, BadEscape> {
    let mut bytes = Vec::with_capacity(text.len());
    while let Some((plain, rest)) = text.split_once('\\') {
        let shown = if rest.starts_with('x') { 3 } else { 1 };
        let (byte, length) = read_escape(rest.as_bytes())
            .ok_or_else(|| BadEscape(rest.chars().take(shown).collect()))?;
        bytes.extend_from_slice(plain.as_bytes());
        bytes.push(byte);
        text = &rest[length..];
    }
    bytes.extend_from_slice(text.as_bytes());
    Ok(bytes)
}

/// The byte that the text after a backslash stands for, and how much of the text that takes.
fn read_escape(text: &[u8]) -> Option<(u8, usize)> {
    let digit = |byte: u8| char::from(byte).to_digit(16).map(|digit| digit as u8);
    match *text {
        [b'\\', ..] => Some((b'\\', 1)),
        [b't', ..] => Some((b'\t', 1)),
        [b'n', ..] => Some((b'\n', 1)),
        [b'r', ..] => Some((b'\r', 1)),
        [b'x', high, low, ..] => Some((digit(high)? << 4 | digit(low)?, 3)),
        _ => None,
    }
}
