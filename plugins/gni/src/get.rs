//! Splitting a get so that the NIC can do it.
//!
//! The hardware needs the local address, the remote address and the length to be multiples of 4.
//! The aligned middle goes straight to the caller's memory, and the ends through scratch memory.

const WORD: u64 = 4;

/// Scratch bytes of each transaction. A get whose words fit is one transaction, however it lies.
pub const SCRATCH: u64 = 256;

/// One aligned read, and the copy that puts its bytes right.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Read {
    pub remote: u64,
    pub length: u64,
    /// Where it lands in the caller's memory, or `None` for scratch memory.
    pub local: Option<u64>,
    /// How many of the first bytes are not wanted.
    pub skip: u64,
    /// Where the wanted bytes belong, and how many they are.
    pub wanted: (u64, u64),
}

/// The reads of a get, to be done in order.
pub fn split(local: u64, remote: u64, length: u64) -> [Option<Read>; 3] {
    let bounced = |offset: u64, count: u64| {
        let skip = remote.wrapping_add(offset) % WORD;
        (count > 0).then(|| Read {
            remote: remote.wrapping_add(offset) - skip,
            length: (skip + count).next_multiple_of(WORD),
            local: None,
            skip,
            wanted: (local + offset, count),
        })
    };
    let aligned = (local | remote | length).is_multiple_of(WORD);
    if !aligned && remote % WORD + length <= SCRATCH {
        return [bounced(0, length), None, None];
    }
    // Where the two addresses are misaligned differently, the middle lands up to 3 bytes from its
    // place and is moved. So it comes first, or it could overwrite an end.
    let [head, gap] = [remote, local].map(|address| address.wrapping_neg() % WORD);
    let middle = (length - head.max(gap)) / WORD * WORD;
    let direct = Read {
        remote: remote.wrapping_add(head),
        length: middle,
        local: Some(local + gap),
        skip: 0,
        wanted: (local + head, middle),
    };
    let tail = bounced(head + middle, length - head - middle);
    [Some(direct), bounced(0, head), tail]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_alignment_gives_aligned_reads_of_the_right_bytes() {
        let source = Vec::from_iter((0..400).map(|index| (index % 251 + 1) as u8));
        for (local, remote) in (0..16).map(|index| (8 + index / 4, 8 + index % 4)) {
            for length in 1..300 {
                let (mut target, mut copied) = (vec![0; 400], 0);
                for read in split(local, remote, length).into_iter().flatten() {
                    let landing = read.local.unwrap_or(0);
                    assert!(
                        read.length > 0 && (read.remote | read.length | landing).is_multiple_of(4)
                    );
                    assert!(
                        read.remote + 4 > remote && read.remote + read.length < remote + length + 4
                    );
                    let bytes = &source[read.remote as usize..][..read.length as usize];
                    match read.local {
                        Some(at) => target[at as usize..][..bytes.len()].copy_from_slice(bytes),
                        None => assert!(read.length <= SCRATCH),
                    }
                    let (at, count) = (read.wanted.0 as usize, read.wanted.1 as usize);
                    target[at..][..count].copy_from_slice(&bytes[read.skip as usize..][..count]);
                    copied += if read.local == Some(at as u64) {
                        0
                    } else {
                        count
                    };
                }
                let mut expected = vec![0; 400];
                expected[local as usize..][..length as usize]
                    .copy_from_slice(&source[remote as usize..][..length as usize]);
                assert_eq!(target, expected, "{length} bytes from {remote} to {local}");
                assert!(local != remote || length <= SCRATCH || copied <= 6);
            }
        }
    }
}
