//! A message on the wire: a mark, the header's length in one byte, the payload's in three
//! (little-endian), the padding's in one, and then the header, the padding and the payload.

use polyrail_plugin_api::{MAX_HEADER, Message};

pub const MAX_PAYLOAD: usize = 1 << 20;
/// Starts every frame, so that foreign bytes are noticed at once. The last byte is the version.
const MARK: [u8; 3] = [0xb7, b'P', 1];
const PREFIX: usize = 8;
/// The kernel often copies a frame to the start of a page. Some CPUs copy at a fraction of their
/// speed unless the source and the target then lie alike within a line, so long payloads are moved there.
const LINE: usize = 64;
const LEAST_PADDED: usize = 2 << 10;
/// The most bytes before a payload.
pub const MAX_HEAD: usize = PREFIX + MAX_HEADER + LINE - 1;

/// The start of a frame, up to its payload.
pub struct Head<'a> {
    pub header: &'a [u8],
    pub payload_len: usize,
    /// Whatever follows the padding.
    pub rest: &'a [u8],
}

/// The bytes that a message takes on the wire.
#[inline]
pub fn length(message: &Message<'_>) -> usize {
    PREFIX + message.header().len() + padding(message) + message.payload_len()
}

#[inline]
fn padding(message: &Message<'_>) -> usize {
    if message.payload_len() < LEAST_PADDED {
        return 0;
    }
    let mut start = PREFIX + message.header().len();
    for part in message.parts() {
        if part.len() >= LEAST_PADDED {
            return part.as_ptr().addr().wrapping_sub(start) % LINE;
        }
        start += part.len();
    }
    0
}

/// Appends everything but the payload.
#[inline]
pub fn write_head(message: &Message<'_>, target: &mut Vec<u8>) {
    let [a, b, c] = MARK;
    let [d, e, f, _] = (message.payload_len() as u32).to_le_bytes();
    let (header, padding) = (message.header(), padding(message));
    target.extend_from_slice(&[a, b, c, header.len() as u8, d, e, f, padding as u8]);
    target.extend_from_slice(header);
    target.resize(target.len() + padding, 0);
}

/// Gives `None` if `bytes` end before the payload starts.
#[inline]
pub fn read_head(bytes: &[u8]) -> Result<Option<Head<'_>>, &'static str> {
    const FOREIGN: &str = "it sent bytes that are not this version of Polyrail's TCP framing";
    // A TLS record starts with its type, here an alert or a handshake, and the version 3.
    let foreign = || match bytes {
        [21 | 22, 3, ..] => "it speaks TLS; put tls in place of tcp in `transports`",
        _ => FOREIGN,
    };
    let Some((&[a, b, c, header_len, d, e, f, padding], rest)) = bytes.split_first_chunk() else {
        let fits = bytes.iter().zip(MARK).all(|(&byte, mark)| byte == mark);
        return if fits { Ok(None) } else { Err(foreign()) };
    };
    let payload_len = u32::from_le_bytes([d, e, f, 0]) as usize;
    if [a, b, c] != MARK {
        return Err(foreign());
    }
    if !within_limits(header_len.into(), payload_len) || usize::from(padding) >= LINE {
        return Err("it sent a frame whose header or payload length is out of range");
    }
    let split = rest.split_at_checked(usize::from(header_len) + usize::from(padding));
    Ok(split.map(|(padded, rest)| Head {
        header: &padded[..header_len.into()],
        payload_len,
        rest,
    }))
}

#[inline]
pub fn within_limits(header_len: usize, payload_len: usize) -> bool {
    (1..=MAX_HEADER).contains(&header_len) && payload_len <= MAX_PAYLOAD
}
