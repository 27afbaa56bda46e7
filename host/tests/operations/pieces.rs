//! Values that are packed and unpacked piece by piece.

use crate::rig::{EXACT, Fabric, Rig, assert_same, pattern};
use polyrail::{ActiveOptions, ErrorKind, PackPieces, Streamed, UnpackPieces};
use std::io;

on_fabrics!(
    either_end_may_go_in_pieces,
    an_active_message_goes_in_pieces,
    a_failure_to_pack_or_unpack_ends_both_sides,
);

/// Bytes that are taken or given in order, and break at some offset.
#[derive(Default)]
struct Tape {
    bytes: Vec<u8>,
    done: usize,
    breaks: Option<(usize, fn() -> io::Error)>,
}

impl Tape {
    fn of(bytes: Vec<u8>) -> Streamed<Self> {
        Self::breaking(bytes, None)
    }

    fn breaking(bytes: Vec<u8>, breaks: Option<(usize, fn() -> io::Error)>) -> Streamed<Self> {
        Streamed::new(Self {
            bytes,
            done: 0,
            breaks,
        })
    }

    fn next(&mut self, offset: usize, length: usize) -> io::Result<&mut [u8]> {
        assert_eq!(offset, self.done);
        self.done += length;
        match self.breaks.filter(|it| it.0 < self.done) {
            Some((_, error)) => Err(error()),
            None => Ok(&mut self.bytes[offset..self.done]),
        }
    }
}

impl PackPieces for Tape {
    fn length(&self) -> usize {
        self.bytes.len()
    }

    fn pack_piece(&mut self, offset: usize, piece: &mut [u8]) -> io::Result<()> {
        piece.copy_from_slice(self.next(offset, piece.len())?);
        Ok(())
    }
}

impl UnpackPieces for Tape {
    fn capacity(&self) -> usize {
        self.bytes.len()
    }

    fn unpack_piece(&mut self, offset: usize, piece: &[u8]) -> io::Result<()> {
        self.next(offset, piece.len())?.copy_from_slice(piece);
        Ok(())
    }
}

fn either_end_may_go_in_pieces(fabric: Fabric) {
    let rig = Rig::new(fabric);
    for length in [0, 1, 5000, 512 << 10, (3 << 20) + 1] {
        let (bytes, room) = (pattern(1, length), || vec![0; length]);
        let first = rig.out.send(1, Tape::of(bytes.clone()));
        let second = rig.out.send(1, Tape::of(bytes.clone()));
        let third = rig.out.send(1, bytes.clone());
        assert_same(&rig.ok(rig.far().receive(1, EXACT, room())).buffer, &bytes);
        for _ in 0..2 {
            let done = rig.ok(rig.far().receive(1, EXACT, Tape::of(room())));
            assert_eq!(done.length, length);
            assert_same(&done.buffer.into_inner().bytes, &bytes);
        }
        assert_eq!(rig.ok(first).buffer.into_inner().done, length);
        rig.ok(second);
        rig.ok(third);
    }
}

fn an_active_message_goes_in_pieces(fabric: Fabric) {
    let (rig, bytes) = (Rig::new(fabric), pattern(1, 2 << 20));
    let (inbox, mut message) = (rig.far().inbox(1, 1).unwrap(), None);
    let send = (rig.out).send_active(1, b"", Tape::of(bytes.clone()), ActiveOptions::default());
    rig.until(|| {
        message = inbox.try_next();
        message.is_some()
    });
    let done = rig.ok(message.unwrap().receive(Tape::of(vec![0; 2 << 20])));
    assert_same(&done.buffer.into_inner().bytes, &bytes);
    rig.ok(send);
}

fn a_failure_to_pack_or_unpack_ends_both_sides(fabric: Fabric) {
    let rig = Rig::new(fabric);
    let ways: [(fn() -> io::Error, _); 2] = [
        (|| io::Error::other("the tape tore"), "the tape tore"),
        (|| panic!("this panic is meant"), "panicked"),
    ];
    for (error, text) in ways {
        let broken = || Tape::breaking(vec![0; 8 << 20], Some((1 << 20, error)));
        let send = rig.out.send(1, broken());
        assert!(
            rig.end(rig.far().receive(1, EXACT, vec![0; 8 << 20]))
                .is_err()
        );
        assert!(rig.end(send).unwrap_err().to_string().contains(text));

        let send = rig.out.send(1, vec![0; 8 << 20]);
        let failed = rig.end(rig.far().receive(1, EXACT, broken())).unwrap_err();
        assert!(failed.to_string().contains(text), "{failed}");
        assert!(rig.end(send).is_err());
    }
    // Only messages can go in pieces.
    let refused = rig.failure(rig.out.send_stream(Tape::of(vec![0; 8])));
    assert!(matches!(
        refused,
        ErrorKind::InvalidArgument | ErrorKind::Unsupported
    ));
    rig.round_trip();
}
