//! Memory that a device may touch, and the one-sided calls on it.

use super::ledger::Purpose;
use super::{Rig, UNTOUCHED, Way};
use crate::case::{Must, Step};
use polyrail_loader::abi::{
    Access, Atomic, AtomicOps, Bytes, MemoryKind, Region, Status, Token, Transfer,
};
use polyrail_loader::driver::{Error, Interface, Posted, Registration, Result};

/// Unregistered bytes on each side of an area, which no access may change.
const MARGIN: usize = 64;

/// An area's memory, which the rig keeps until its interfaces have closed.
pub(super) struct Owned {
    registration: Option<Registration>,
    _words: Vec<u64>,
}

/// Aligned memory, registered if the transport needs that. Valid until the case ends.
#[derive(Clone, Debug)]
pub(crate) struct Area {
    index: usize,
    pub address: usize,
    pub length: usize,
    local_key: Vec<u8>,
    pub remote_key: Vec<u8>,
}

impl Area {
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.length);
        let target = (self.address + offset) as *mut u8;
        // SAFETY: the range is inside the area, and cases write only while no access is in flight.
        unsafe { target.copy_from(bytes.as_ptr(), bytes.len()) }
    }

    pub fn read(&self) -> Vec<u8> {
        self.read_with_margins()[MARGIN..][..self.length].to_vec()
    }

    pub fn read_with_margins(&self) -> Vec<u8> {
        let first = (self.address - MARGIN) as *const u8;
        // SAFETY: the area and its margins are one allocation, which the rig keeps.
        unsafe { std::slice::from_raw_parts(first, self.length + 2 * MARGIN) }.to_vec()
    }

    /// What [`read_with_margins`](Self::read_with_margins) gives once `bytes` land at `offset`.
    pub fn after_writing(&self, offset: usize, bytes: &[u8]) -> Vec<u8> {
        let mut expected = self.read_with_margins();
        expected[MARGIN + offset..][..bytes.len()].copy_from_slice(bytes);
        expected
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Put,
    Get,
}

fn keyless(
    (local, length): (*mut u8, usize),
    (remote, offset): (&Area, usize),
    token: Token,
) -> Transfer {
    Transfer {
        local,
        length,
        local_key: Bytes::of(&[]),
        remote_address: (remote.address + offset) as u64,
        remote_key: Bytes::of(&remote.remote_key),
        token,
    }
}

/// A plugin that always declines runs the case out of time.
fn unless_declined(posted: Result<Posted>) -> Result<Posted> {
    match posted {
        Err(error) if error.status() == Status::UNAVAILABLE => Ok(Posted::WouldBlock),
        posted => posted,
    }
}

impl Rig {
    pub fn area(&mut self, end: usize, length: usize, access: Access) -> Step<Area> {
        let mut words = vec![0_u64; (length + 2 * MARGIN).div_ceil(8)];
        // SAFETY: it fills exactly the vector's own words.
        unsafe { words.as_mut_ptr().write_bytes(UNTOUCHED, words.len()) };
        let region = Region {
            address: words.as_mut_ptr() as usize + MARGIN,
            length,
            access,
            kind: MemoryKind::HOST,
            dmabuf: -1,
            dmabuf_offset: 0,
        };
        let end = &self.ends[end];
        // SAFETY: the words are dropped after the registration, and touched only through pointers.
        let register = || unsafe { Registration::new(&end.transport, &end.device, &region) };
        let registration = end.transport.has_registration().then(register);
        let registration = registration.transpose().must("register")?;
        let keys = registration
            .as_ref()
            .map(|it| [it.local_key, it.remote_key]);
        let keys = keys.map(|keys| keys.map(|key| key.as_bytes().to_vec()));
        let [local_key, remote_key] = keys.unwrap_or_default();
        self.areas.push(Owned {
            registration,
            _words: words,
        });
        Ok(Area {
            index: self.areas.len() - 1,
            address: region.address,
            length,
            local_key,
            remote_key,
        })
    }

    pub fn deregister(&mut self, area: &Area) {
        self.areas[area.index].registration = None;
    }

    /// Starts a put or get between offsets into two areas. Only `local` has to contain the range.
    pub fn transfer(
        &mut self,
        way: Way,
        direction: Direction,
        (local, local_offset): (&Area, usize),
        (remote, remote_offset): (&Area, usize),
        length: usize,
    ) -> Step<Result<usize>> {
        assert!(local_offset + length <= local.length);
        self.post(way, |interface, token| {
            let transfer = Transfer {
                local: (local.address + local_offset) as *mut u8,
                length,
                local_key: Bytes::of(&local.local_key),
                remote_address: (remote.address + remote_offset) as u64,
                remote_key: Bytes::of(&remote.remote_key),
                token,
            };
            // SAFETY: the rig keeps the local area until every token is back.
            unsafe {
                match direction {
                    Direction::Put => interface.put(way.out, &transfer),
                    Direction::Get => interface.get(way.out, &transfer),
                }
            }
        })
    }

    /// Makes a buffered put, from memory that is overwritten straight afterwards.
    pub fn put_buffered(
        &mut self,
        way: Way,
        bytes: &[u8],
        remote: (&Area, usize),
    ) -> Step<Result<usize>> {
        self.post(way, |interface, token| {
            let mut own = bytes.to_vec();
            let transfer = keyless((own.as_mut_ptr(), own.len()), remote, token);
            // SAFETY: the bytes and the key outlive the call.
            let posted = unsafe { interface.put_buffered(way.out, &transfer) };
            std::hint::black_box(&mut own).fill(UNTOUCHED);
            match unless_declined(posted)? {
                Posted::Pending => {
                    std::mem::forget(own);
                    Err(Error::new(Status::FAILED, "it kept its token"))
                }
                posted => Ok(posted),
            }
        })
    }

    /// Starts a buffered get, which is not given the local area's key.
    pub fn get_buffered(
        &mut self,
        way: Way,
        (local, offset): (&Area, usize),
        remote: (&Area, usize),
        length: usize,
    ) -> Step<Result<usize>> {
        assert!(offset + length <= local.length);
        self.post(way, |interface, token| {
            let transfer = keyless(((local.address + offset) as *mut u8, length), remote, token);
            // SAFETY: the rig keeps the local area until every token is back.
            unless_declined(unsafe { interface.get_buffered(way.out, &transfer) })
        })
    }

    pub fn flush(&mut self, way: Way) -> Step<Result<usize>> {
        self.post(way, |interface, token| interface.flush(way.out, token))
    }

    /// Starts an atomic on a word of `width` bytes.
    pub fn atomic(
        &mut self,
        way: Way,
        (op, width): (AtomicOps, usize),
        (remote, offset): (&Area, usize),
        [operand, compare]: [u64; 2],
    ) -> Step<Result<usize>> {
        self.post(way, |interface, token| {
            let atomic = Atomic {
                op,
                width: width as u32,
                operand,
                compare,
                remote_address: (remote.address + offset) as u64,
                remote_key: Bytes::of(&remote.remote_key),
                token,
            };
            // SAFETY: the key outlives the call.
            match unsafe { interface.atomic(way.out, &atomic) }? {
                Posted::Done => Err(Error::new(Status::FAILED, "it returned OK, not PENDING")),
                posted => Ok(posted),
            }
        })
    }

    /// Waits for the result of an operation that was started.
    pub fn finish(&mut self, way: Way, started: Result<usize>) -> Step<Result<u64>> {
        let index = match started {
            Ok(index) => index,
            Err(error) => return Ok(Err(error)),
        };
        let mut result = None;
        self.wait("a one-sided operation to complete", |rig| {
            result.clone_from(&rig.ends[way.from].ledger.operations[index].result);
            Ok(result.is_some())
        })?;
        Ok(result.expect("the wait ended"))
    }

    /// Repeats `call` while it would block, and gives the operation's index or the failure.
    fn post(
        &mut self,
        way: Way,
        mut call: impl FnMut(&mut Interface, Token) -> Result<Posted>,
    ) -> Step<Result<usize>> {
        let mut started = None;
        self.ends[way.from].asleep = false;
        self.wait("room for a one-sided operation", |rig| {
            let end = &mut rig.ends[way.from];
            if !end.asleep {
                let token = end.ledger.next_token();
                let posted = call(end.interface(), token);
                let recorded = posted.map(|posted| end.record(way.out, posted, Purpose::OneSided));
                started = recorded.transpose();
            }
            Ok(started.is_some())
        })?;
        Ok(started.expect("the wait ended"))
    }
}
