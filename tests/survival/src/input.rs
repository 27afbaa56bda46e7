//! Reading choices from a fuzzer's bytes.

/// Values at which lengths, offsets and ids tend to go wrong.
#[rustfmt::skip]
const EDGES: &[u64] = &[
    0, 1, 2, 7, 8, 255, 256, 511, 513, 65_535, 1 << 20, 16 << 20, 1 << 31, u32::MAX as u64,
    1 << 32, 1 << 32 | 1, 1 << 32 | 2, 1 << 63, u64::MAX - 7, u64::MAX - 1, u64::MAX,
];

/// Gives zeros once it is spent.
pub struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    pub fn is_spent(&self) -> bool {
        self.0.is_empty()
    }

    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().map_or(0, |byte| *byte)
    }

    /// A number below `limit`, or 0.
    pub fn below(&mut self, limit: usize) -> usize {
        let high = if limit > 256 { self.byte() } else { 0 };
        usize::from(u16::from_le_bytes([self.byte(), high])) % limit.max(1)
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    pub fn bytes(&mut self, most: usize) -> &'a [u8] {
        let length = self.below(most + 1).min(self.0.len());
        self.0.split_off(..length).unwrap_or_default()
    }

    /// Makes one change to `bytes`.
    pub fn damage(&mut self, bytes: &mut Vec<u8>) {
        let place = self.below(bytes.len());
        let replacement = match self.below(7) {
            0 => return bytes.truncate(place),
            1 => return drop(bytes.splice(place..place, self.bytes(16).to_vec())),
            2 => vec![self.byte()],
            3 => Vec::from_iter(bytes.get(place).map(|old| old.wrapping_add(self.byte()))),
            4 => self.bytes(16).to_vec(),
            _ => self.pick(EDGES).to_le_bytes()[..self.pick(&[8, 8, 4, 2])].to_vec(),
        };
        for (old, new) in bytes[place..].iter_mut().zip(replacement) {
            *old = new;
        }
    }
}
