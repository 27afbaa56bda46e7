//! The bytes of checked messages, which differ by position and from one message to the next.

use anyhow::{Result, bail};

fn word(message: u64, index: u64) -> [u8; 8] {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let mixed = (index + 1).wrapping_mul(ODD);
    // An odd step changes even a one-byte message for 256 messages on end.
    let step = message.wrapping_mul(0x0101_0101_0101_0101);
    (mixed ^ mixed >> 29).wrapping_add(step).to_le_bytes()
}

/// Writes the content of this message.
pub fn fill(message: u64, bytes: &mut [u8]) {
    let whole = bytes.len() / 8;
    let (words, tail) = bytes.split_at_mut(whole * 8);
    for (index, chunk) in (0..).zip(words.chunks_exact_mut(8)) {
        chunk.copy_from_slice(&word(message, index));
    }
    tail.copy_from_slice(&word(message, whole as u64)[..tail.len()]);
}

/// Fails, naming the first wrong byte, unless `found` is `expected`.
pub fn compare(message: u64, found: &[u8], expected: &[u8]) -> Result<()> {
    if found == expected {
        return Ok(());
    }
    match (found.iter().zip(expected).enumerate()).find(|(_, (found, expected))| found != expected)
    {
        Some((offset, (found, expected))) => {
            bail!(
                "wrong data: byte {offset} of message {message} is {found:#04x}, not {expected:#04x}"
            )
        }
        None => bail!(
            "wrong data: message {message} has {} bytes, not {}",
            found.len(),
            expected.len()
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::{compare, fill};

    fn message(number: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        fill(number, &mut bytes);
        bytes
    }

    #[test]
    fn any_wrong_byte_is_named() {
        let expected = message(7, 21);
        for offset in 0..expected.len() {
            let mut found = expected.clone();
            found[offset] ^= 1;
            let error = compare(7, &found, &expected).unwrap_err().to_string();
            assert!(
                error.contains(&format!("byte {offset} of message 7")),
                "{error}"
            );
        }
        assert!(compare(7, &expected[..20], &expected).is_err());
    }

    #[test]
    fn a_stale_or_shifted_message_differs_in_every_part() {
        let (old, new) = (message(1, 4096), message(33, 4096));
        assert!(old.iter().zip(&new).all(|(old, new)| old != new));
        assert!(old.chunks(8).zip(old[64..].chunks(8)).all(|(a, b)| a != b));
    }
}
