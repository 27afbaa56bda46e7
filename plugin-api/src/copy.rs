//! Copying payloads, without two costs of `memcpy`.
//!
//! One is the call, which outweighs the copy of a few words. The other is `rep movsb`, which glibc
//! uses from about 2 KiB. On AMD's Zen 3 that is 25 times slower when the target lies 1 to 31 bytes
//! further into its page than the source does. It is no rare case: a large block from `malloc`
//! starts 16 bytes into a page, and a transport's buffers start on one.

use crate::unlikely;

/// The most bytes that are copied without a call.
const FEW: usize = 128;
/// A length that glibc copies by vector instructions on any CPU.
const PIECE: usize = 2 << 10;
const PAGE: usize = 4 << 10;

/// As [`slice::copy_from_slice`].
///
/// # Panics
/// If the lengths differ.
#[inline(always)]
pub fn slice(target: &mut [u8], source: &[u8]) {
    assert!(target.len() == source.len());
    // SAFETY: both have that length, and a mutable slice overlaps no other.
    unsafe { raw(source.as_ptr(), target.as_mut_ptr(), source.len()) }
}

/// As [`std::ptr::copy_nonoverlapping`].
///
/// # Safety
/// As for that.
#[inline(always)]
pub unsafe fn raw(from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: the caller's promise covers `length` bytes, and each piece below is within them.
    let piece = move |start: usize, width: usize| unsafe {
        (to.add(start)).copy_from_nonoverlapping(from.add(start), width)
    };
    let ends = |width: usize| {
        piece(0, width);
        piece(length - width, width);
    };
    if length.wrapping_sub(8) <= 8 {
        return ends(8);
    }
    unlikely();
    if length > FEW {
        in_pieces(from, to, length, piece)
    } else if length > 32 {
        if length > 64 { ends(64) } else { ends(32) }
    } else if length >= 4 {
        // From 8 to 16 bytes were copied above.
        if length > 16 { ends(16) } else { ends(4) }
    } else if length >= 2 {
        ends(2)
    } else if length == 1 {
        piece(0, 1)
    }
}

/// Gives `copy` the start and the length of each piece of a copy between ranges that lie apart.
/// There are several only where `memcpy` would be slow with one.
#[inline(always)]
pub fn in_pieces(from: *const u8, to: *mut u8, length: usize, copy: impl Fn(usize, usize)) {
    #[cold]
    #[inline(never)]
    fn cut_up(length: usize, copy: impl Fn(usize, usize)) {
        for start in (0..length).step_by(PIECE) {
            copy(start, PIECE.min(length - start));
        }
    }
    match length > PIECE && (1..32).contains(&(to.addr().wrapping_sub(from.addr()) % PAGE)) {
        true => cut_up(length, copy),
        false => copy(0, length),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::cell::Cell;

    #[test]
    fn every_length_is_copied_and_nothing_around_it() {
        let source = Vec::from_iter((0..3 * PAGE).map(|at| (at % 251) as u8 + 1));
        for length in (0..=FEW + 1).chain([PIECE, PIECE + 1, 2 * PAGE + 5]) {
            for lead in [0, 1, 16, 31, 32] {
                let mut target = vec![0; 4 * PAGE];
                let start = (source.as_ptr().addr() + lead).wrapping_sub(target.as_ptr().addr());
                let (before, rest) = target.split_at_mut(start % PAGE);
                let (place, after) = rest.split_at_mut(length);
                slice(place, &source[..length]);
                assert_eq!(place, &source[..length]);
                assert!(before.iter().chain(&*after).all(|&byte| byte == 0));
            }
        }
    }

    #[test]
    fn only_a_target_just_ahead_in_its_page_is_copied_in_pieces() {
        let pieces = [0, 1, 31, 32, PAGE - 16].map(|lead| {
            let (count, to) = (
                Cell::new(0),
                std::ptr::without_provenance_mut(8 * PAGE + lead),
            );
            in_pieces(std::ptr::null(), to, 3 * PIECE, |_, _| {
                count.set(count.get() + 1)
            });
            count.get()
        });
        assert_eq!(pieces, [1, 3, 3, 1, 1]);
    }
}
