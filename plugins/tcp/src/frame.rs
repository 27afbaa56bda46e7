//! A message on the wire: a mark, the header's length in one byte, the payload's in four
//! (little-endian), the header and the payload.

use polyrail_plugin_api::{MAX_HEADER, Message};

pub const MAX_PAYLOAD: usize = 1 << 20;
/// Starts every frame, so that foreign bytes are noticed at once. The last byte is the version.
const MARK: [u8; 3] = [0xb7, b'P', 1];
const PREFIX: usize = 8;
/// The most bytes before a payload.
pub const MAX_HEAD: usize = PREFIX + MAX_HEADER;

/// The start of a frame, up to its payload.
pub struct Head<'a> {
    pub header: &'a [u8],
    pub payload_len: usize,
    /// Whatever follows the header.
    pub rest: &'a [u8],
}

/// The bytes that a message takes on the wire.
#[inline]
pub fn length(message: &Message<'_>) -> usize {
    PREFIX + message.header().len() + message.payload_len()
}

/// Appends everything but the payload.
#[inline]
pub fn write_head(message: &Message<'_>, target: &mut Vec<u8>) {
    let [a, b, c] = MARK;
    let [d, e, f, g] = (message.payload_len() as u32).to_le_bytes();
    target.extend_from_slice(&[a, b, c, message.header().len() as u8, d, e, f, g]);
    target.extend_from_slice(message.header());
}

/// Gives `None` if `bytes` end before the header does.
#[inline]
pub fn read_head(bytes: &[u8]) -> Result<Option<Head<'_>>, &'static str> {
    const FOREIGN: &str = "it sent bytes that are not this version of Polyrail's TCP framing";
    // A TLS record starts with its type, here an alert or a handshake, and the version 3.
    let foreign = || match bytes {
        [21 | 22, 3, ..] => "it speaks TLS; put tls in place of tcp in `transports`",
        _ => FOREIGN,
    };
    let Some((&[a, b, c, header_len, d, e, f, g], rest)) = bytes.split_first_chunk() else {
        let fits = bytes.iter().zip(MARK).all(|(&byte, mark)| byte == mark);
        return if fits { Ok(None) } else { Err(foreign()) };
    };
    let payload_len = u32::from_le_bytes([d, e, f, g]) as usize;
    if [a, b, c] != MARK {
        return Err(foreign());
    }
    if !within_limits(header_len.into(), payload_len) {
        return Err("it sent a frame whose header or payload length is out of range");
    }
    let split = rest.split_at_checked(header_len.into());
    Ok(split.map(|(header, rest)| Head {
        header,
        payload_len,
        rest,
    }))
}

#[inline]
pub fn within_limits(header_len: usize, payload_len: usize) -> bool {
    (1..=MAX_HEADER).contains(&header_len) && payload_len <= MAX_PAYLOAD
}
