//! The measuring loops for tagged messages, active messages and streams.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use polyrail::ActiveOptions;
use polyrail::raw::{Buffer, Started};

use super::case::{StreamReceive, Test};
use super::link::{ACTIVE_ID, Link};
use super::meter::{Meter, Timing};
use super::pattern;
use super::session::Role;

const TAG: u64 = 0x7061_796c_6f61_6400;
const RECEIPT_TAG: u64 = 1;

/// A way to send and receive. Each gets its own copy of the loops.
trait Carrier {
    fn send(&mut self, link: &mut Link, buffer: Buffer, number: u64, cookie: u64) -> Started;

    /// Starts receiving into a slot. `false` says that the message was used where it arrived.
    fn receive(&mut self, link: &mut Link, slot: usize, number: u64) -> Result<bool>;
}

/// Runs the iterations with these numbers.
pub fn round(link: &mut Link, numbers: Range<u64>) -> Result<Timing> {
    let style = &link.case.style;
    let (mask, probes) = (if style.wildcard { 0 } else { u64::MAX }, style.unexpected);
    match link.case.test {
        Test::TagLat | Test::TagBw => measure(link, Tagged::<false> { mask, probes }, numbers),
        Test::TagSyncLat | Test::TagSyncBw => {
            measure(link, Tagged::<true> { mask, probes }, numbers)
        }
        Test::StreamLat | Test::StreamBw => {
            let in_place = style.stream_receive == StreamReceive::RecvData;
            measure(link, Stream { in_place }, numbers)
        }
        _ => measure(
            link,
            Active {
                header: vec![0; style.header],
                copies: style.copy,
            },
            numbers,
        ),
    }
}

fn measure(link: &mut Link, carrier: impl Carrier, numbers: Range<u64>) -> Result<Timing> {
    let iterations = numbers.end - numbers.start;
    let mut flow = Flow {
        unchecked: vec![None; link.window],
        link,
        carrier,
    };
    flow.link.barrier()?;
    let mut meter = Meter::start(iterations);
    match flow.link.case.test.is_ping_pong() {
        true => flow.ping_pong(numbers, &mut meter)?,
        false => flow.one_way(numbers, &mut meter)?,
    }
    flow.link.finish_all()?;
    Ok(meter.finish(iterations))
}

struct Flow<'a, 'b, C> {
    link: &'a mut Link<'b>,
    carrier: C,
    /// The number of the message that each slot is to be checked for.
    unchecked: Vec<Option<u64>>,
}

impl<C: Carrier> Flow<'_, '_, C> {
    fn ping_pong(&mut self, numbers: Range<u64>, meter: &mut Meter) -> Result<()> {
        let role = self.link.role;
        for number in numbers {
            let (ping, pong) = (2 * number, 2 * number + 1);
            if role.leads() {
                self.send(0, ping)?;
            }
            if role.serves() {
                self.receive(0, ping)?;
                self.settle(0)?;
                self.send(0, pong)?;
            }
            if role.leads() {
                self.receive(0, pong)?;
                self.settle(0)?;
            }
            meter.lap();
        }
        Ok(())
    }

    fn one_way(&mut self, numbers: Range<u64>, meter: &mut Meter) -> Result<()> {
        let (role, mut slot) = (self.link.role, 0);
        for number in numbers {
            if role.leads() {
                self.send(slot, number)?;
            }
            if role.serves() {
                self.settle(slot)?;
                self.receive(slot, number)?;
            }
            slot = self.link.after(slot);
            meter.lap();
        }
        (0..self.link.window).try_for_each(|slot| self.settle(slot))?;
        // The time runs until the last message has been received, not only sent.
        match role {
            Role::Client => self.link.call(|link, cookie| {
                link.engine
                    .receive(RECEIPT_TAG, u64::MAX, Buffer::empty(), cookie)
            }),
            Role::Server => self.link.call(|link, cookie| {
                link.engine
                    .send(link.endpoint, RECEIPT_TAG, Buffer::empty(), cookie)
            }),
            Role::Both => Ok(()),
        }
    }

    #[inline(always)]
    fn send(&mut self, slot: usize, number: u64) -> Result<()> {
        self.link.finish(slot)?;
        if self.link.verify {
            self.link.fill(slot, number)?;
        }
        let buffer = self.link.source(slot);
        self.link.start(slot, |link, cookie| {
            self.carrier.send(link, buffer, number, cookie)
        })
    }

    #[inline(always)]
    fn receive(&mut self, slot: usize, number: u64) -> Result<()> {
        if self.link.verify {
            self.link.spoil(slot, number)?;
        }
        if self.carrier.receive(self.link, slot, number)? && self.link.verify {
            self.unchecked[slot] = Some(number);
        }
        Ok(())
    }

    /// Waits for the slot's receive, if it has one.
    #[inline(always)]
    fn settle(&mut self, slot: usize) -> Result<()> {
        let length = self.link.finish(self.link.window + slot)?.length;
        if self.link.verify
            && let Some(number) = self.unchecked[slot].take()
        {
            let size = self.link.size;
            ensure!(
                length == size,
                "wrong data: message {number} has {length} bytes, not {size}"
            );
            self.link.check(slot, number)?;
        }
        Ok(())
    }
}

struct Tagged<const SYNC: bool> {
    mask: u64,
    probes: bool,
}

impl<const SYNC: bool> Carrier for Tagged<SYNC> {
    #[inline(always)]
    fn send(&mut self, link: &mut Link, buffer: Buffer, _: u64, cookie: u64) -> Started {
        match SYNC {
            true => link.engine.send_sync(link.endpoint, TAG, buffer, cookie),
            false => link.engine.send(link.endpoint, TAG, buffer, cookie),
        }
    }

    #[inline(always)]
    fn receive(&mut self, link: &mut Link, slot: usize, _: u64) -> Result<bool> {
        while self.probes && link.engine.probe(TAG, self.mask, false).is_none() {
            link.advance()?;
        }
        let buffer = link.destination(slot);
        link.start(link.window + slot, |link, cookie| {
            link.engine.receive(TAG, self.mask, buffer, cookie)
        })?;
        Ok(true)
    }
}

struct Active {
    header: Vec<u8>,
    copies: bool,
}

impl Carrier for Active {
    #[inline(always)]
    fn send(&mut self, link: &mut Link, buffer: Buffer, number: u64, cookie: u64) -> Started {
        if link.verify {
            pattern::fill(!number, &mut self.header);
        }
        let options = ActiveOptions::default();
        (link.engine).send_active(
            link.endpoint,
            ACTIVE_ID,
            &self.header,
            buffer,
            options,
            cookie,
        )
    }

    #[inline(always)]
    fn receive(&mut self, link: &mut Link, slot: usize, number: u64) -> Result<bool> {
        let message = loop {
            match link.arrived.pop_front() {
                Some(message) => break message,
                None => link.advance()?,
            }
        };
        let held = link
            .engine
            .held(message)
            .context("an active message was lost")?;
        if link.verify {
            pattern::fill(!number, &mut self.header);
            pattern::compare(number, held.header, &self.header).context("in a header")?;
        }
        if held.waits || self.copies {
            let buffer = link.destination(slot);
            link.start(link.window + slot, |link, cookie| {
                link.engine.fetch(message, buffer, cookie)
            })?;
            return Ok(true);
        }
        if link.verify {
            held.data.clone_into(&mut link.found);
            link.check_found(number)?;
        }
        link.engine.release(message);
        Ok(false)
    }
}

struct Stream {
    in_place: bool,
}

impl Carrier for Stream {
    #[inline(always)]
    fn send(&mut self, link: &mut Link, buffer: Buffer, _: u64, cookie: u64) -> Started {
        link.engine.send_stream(link.endpoint, buffer, cookie)
    }

    #[inline(always)]
    fn receive(&mut self, link: &mut Link, slot: usize, number: u64) -> Result<bool> {
        if !self.in_place {
            let buffer = link.destination(slot);
            link.start(link.window + slot, |link, cookie| {
                link.engine
                    .receive_stream(link.endpoint, buffer, true, 1, cookie)
            })?;
            return Ok(true);
        }
        let mut done = 0;
        while done < link.size {
            let Some((chunk, used)) = link
                .chunk
                .as_mut()
                .filter(|(chunk, used)| *used < chunk.len())
            else {
                let taken = link.engine.take_stream_chunk(link.endpoint);
                link.chunk = taken
                    .map_err(|error| link.explain(error))?
                    .map(|chunk| (chunk, 0));
                if link.chunk.is_none() {
                    link.advance()?;
                }
                continue;
            };
            let length = (link.size - done).min(chunk.len() - *used);
            if link.verify {
                link.found[done..][..length].copy_from_slice(&chunk[*used..][..length]);
            }
            *used += length;
            done += length;
        }
        if link.verify {
            link.check_found(number)?;
        }
        Ok(false)
    }
}
