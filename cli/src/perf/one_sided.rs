//! The measuring loops for put, get and atomics.

use std::ops::Range;

use anyhow::{Result, ensure};
use polyrail::{Atomic, AtomicOp};

use super::case::Test;
use super::control::{Message, out_of_turn};
use super::link::Link;
use super::meter::{Meter, Timing};
use super::session::Role;

/// Runs the iterations with these numbers.
pub fn round(link: &mut Link, numbers: Range<u64>) -> Result<Timing> {
    let (test, end) = (link.case.test, numbers.end);
    let iterations = end - numbers.start;
    if test == Test::UcpGet && link.verify && link.role.serves() {
        (0..link.window).try_for_each(|slot| link.fill(slot, end + slot as u64))?;
    }
    link.barrier()?;
    let mut meter = Meter::start(iterations);
    match test {
        Test::UcpPutLat => put_ping_pong(link, numbers, &mut meter)?,
        Test::UcpPutBw if link.verify => checked_puts(link, numbers, &mut meter)?,
        _ if link.role == Role::Server => {}
        Test::UcpPutBw => puts(link, numbers, &mut meter)?,
        Test::UcpGet => gets(link, numbers, &mut meter)?,
        _ => atomics(link, numbers, &mut meter)?,
    }
    flush(link)?;
    let timing = meter.finish(iterations);
    meet(link)?;

    if test.is_atomic() && link.verify && link.role.serves() {
        let mut bytes = [0; 8];
        link.incoming.read(0, &mut bytes[..link.size])?;
        let word = match bytes {
            [a, b, c, d, ..] if link.size == 4 => u32::from_ne_bytes([a, b, c, d]).into(),
            _ => u64::from_ne_bytes(bytes),
        };
        check_word(link, word, end)?;
    }
    Ok(timing)
}

fn flush(link: &mut Link) -> Result<()> {
    link.finish_all()?;
    link.call(|link, cookie| link.engine.flush(link.endpoint, cookie))
}

/// The barrier at which the target waits for the initiator's operations.
fn meet(link: &mut Link) -> Result<()> {
    if !(link.case.style.idle_target && link.role == Role::Server) || link.case.test.is_ping_pong()
    {
        return link.barrier();
    }
    link.channel.send(&Message::Arrived)?;
    ensure!(
        matches!(link.channel.receive()?, Message::Arrived),
        out_of_turn()
    );
    Ok(())
}

#[inline(always)]
fn put(link: &mut Link, slot: usize) -> Result<()> {
    let (buffer, address) = (link.source(slot), remote(link, link.outgoing.offset(slot)));
    link.start(slot, |link, cookie| {
        link.engine
            .put(link.endpoint, buffer, address, &link.key, cookie)
    })
}

/// The address of an offset in the peer's buffers, which are laid out as ours are.
#[inline(always)]
fn remote(link: &Link, offset: usize) -> u64 {
    link.key.address().wrapping_add(offset as u64)
}

/// Like `ucx_perftest`, it watches the message's last byte. The others may land after that one,
/// so a checked message is followed by a fence and a signal.
fn put_ping_pong(link: &mut Link, numbers: Range<u64>, meter: &mut Meter) -> Result<()> {
    let watched = if link.verify {
        link.outgoing.signal()
    } else {
        link.size - 1
    };
    let mark = |number: u64| [number as u8 | 0x80];
    let send = |link: &mut Link, number: u64| {
        link.finish(0)?;
        link.outgoing.write(watched, &mark(number))?;
        if !link.verify {
            return put(link, 0);
        }
        link.fill(0, number)?;
        put(link, 0)?;
        link.engine.fence();
        let (signal, address) = (link.signal(), remote(link, watched));
        link.call(|link, cookie| {
            link.engine
                .put(link.endpoint, signal, address, &link.key, cookie)
        })
    };
    let receive = |link: &mut Link, number: u64| {
        let mut byte = [0];
        while link
            .incoming
            .read(watched, &mut byte)
            .map(|()| byte != mark(number))?
        {
            link.advance()?;
        }
        std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
        if link.verify {
            link.check(0, number)
        } else {
            Ok(())
        }
    };
    // A peer that writes this memory directly wakes nobody.
    link.sleeps = false;
    for number in numbers {
        let (ping, pong) = (2 * number, 2 * number + 1);
        if link.role.leads() {
            send(link, ping)?;
        }
        if link.role.serves() {
            receive(link, ping)?;
            send(link, pong)?;
        }
        if link.role.leads() {
            receive(link, pong)?;
        }
        meter.lap();
    }
    Ok(())
}

fn puts(link: &mut Link, numbers: Range<u64>, meter: &mut Meter) -> Result<()> {
    let mut slot = 0;
    for _ in numbers {
        link.finish(slot)?;
        put(link, slot)?;
        slot = link.after(slot);
        meter.lap();
    }
    Ok(())
}

/// The target checks each window of puts before the next overwrites it.
fn checked_puts(link: &mut Link, numbers: Range<u64>, meter: &mut Meter) -> Result<()> {
    for first in numbers.clone().step_by(link.window) {
        let window = (0..link.window).zip(first..numbers.end);
        if link.role.leads() {
            for (slot, number) in window.clone() {
                link.fill(slot, number)?;
                put(link, slot)?;
                meter.lap();
            }
            flush(link)?;
        }
        meet(link)?;
        if link.role.serves() {
            for (slot, number) in window {
                link.check(slot, number)?;
                link.spoil(slot, number + link.window as u64)?;
            }
        }
        link.barrier()?;
    }
    Ok(())
}

/// Starts an operation for each number, and passes each to `check` once it has ended.
#[inline(always)]
fn fetches(
    link: &mut Link,
    numbers: Range<u64>,
    meter: &mut Meter,
    start: impl Fn(&mut Link, usize, u64) -> Result<()>,
    check: impl Fn(&mut Link, usize, u64, u64) -> Result<()>,
) -> Result<()> {
    let (mut started, mut slot) = (vec![None; link.window], 0);
    let mut settle = |link: &mut Link, slot: usize, next: Option<u64>| {
        let value = link.finish(slot)?.value;
        match link
            .verify
            .then(|| std::mem::replace(&mut started[slot], next))
            .flatten()
        {
            Some(number) => check(link, slot, number, value),
            None => Ok(()),
        }
    };
    for number in numbers {
        settle(link, slot, Some(number))?;
        start(link, slot, number)?;
        slot = link.after(slot);
        // With a window of one, the time of an iteration is that of its own operation.
        link.finish(slot)?;
        meter.lap();
    }
    (0..link.window).try_for_each(|slot| settle(link, slot, None))
}

fn gets(link: &mut Link, numbers: Range<u64>, meter: &mut Meter) -> Result<()> {
    let end = numbers.end;
    let get = |link: &mut Link, slot: usize, _| {
        if link.verify {
            link.spoil(slot, end + slot as u64)?;
        }
        let (buffer, address) = (
            link.destination(slot),
            remote(link, link.incoming.offset(slot)),
        );
        link.start(slot, |link, cookie| {
            link.engine
                .get(link.endpoint, buffer, address, &link.key, cookie)
        })
    };
    fetches(link, numbers, meter, get, |link, slot, _, _| {
        link.check(slot, end + slot as u64)
    })
}

/// Each operation takes the word from its own number to the next.
fn atomics(link: &mut Link, numbers: Range<u64>, meter: &mut Meter) -> Result<()> {
    let (test, address) = (link.case.test, link.key.address());
    let fetch = test != Test::UcpAdd;
    let start = |link: &mut Link, slot: usize, number: u64| {
        let (op, operand) = match test {
            Test::UcpSwap => (AtomicOp::Swap, number + 1),
            Test::UcpCswap => (AtomicOp::CompareSwap(narrow(link, number)), number + 1),
            _ => (AtomicOp::Add, 1),
        };
        let atomic = if link.size == 4 {
            Atomic::u32(op, operand as u32)
        } else {
            Atomic::u64(op, operand)
        };
        link.start(slot, |link, cookie| {
            link.engine
                .atomic(link.endpoint, atomic, fetch, address, &link.key, cookie)
        })
    };
    let check = |link: &mut Link, _, number, value| {
        if fetch {
            check_word(link, value, number)
        } else {
            Ok(())
        }
    };
    fetches(link, numbers, meter, start, check)
}

#[inline(always)]
fn narrow(link: &Link, number: u64) -> u64 {
    if link.size == 4 {
        u64::from(number as u32)
    } else {
        number
    }
}

fn check_word(link: &Link, found: u64, operations: u64) -> Result<()> {
    ensure!(
        found == narrow(link, operations),
        "wrong data: the word is {found} after {operations} atomics"
    );
    Ok(())
}
