//! A short text for a client of another protocol, in a form that it will show to its user.

/// How an HTTP/2 client begins.
pub(in crate::connect) const HTTP2_START: [u8; 4] = *b"PRI ";

/// For a client whose first bytes were `start`.
pub(in crate::connect) fn notice(start: [u8; 4], text: &str) -> Vec<u8> {
    let text = super::shorten(text);
    if start != HTTP2_START {
        let length = text.len();
        let head =
            format!("HTTP/1.1 400 Bad Request\r\ncontent-length: {length}\r\nconnection: close");
        return format!("{head}\r\n\r\n{text}").into();
    }
    // RFC 9113: an empty SETTINGS, then a GOAWAY of PROTOCOL_ERROR with the text as debug data.
    let settings = [0, 0, 0, 4, 0, 0, 0, 0, 0];
    let [high, low] = (8 + text.len() as u16).to_be_bytes();
    let go_away = [0, high, low, 7, 0, 0, 0, 0, 0];
    [&settings[..], &go_away, &[0, 0, 0, 0, 0, 0, 0, 1], text.as_bytes()].concat()
}

#[test]
fn a_go_away_states_the_length_of_any_text() {
    for length in [0, 247, 248, 500, 70_000] {
        let bytes = notice(HTTP2_START, &"x".repeat(length));
        let (header, payload) = bytes[9..].split_at(9);
        assert_eq!(
            u32::from_be_bytes([0, header[0], header[1], header[2]]) as usize,
            payload.len()
        );
    }
}
