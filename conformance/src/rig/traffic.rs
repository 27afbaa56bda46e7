//! Making connections, and sending checked messages over them.

use super::ledger::Connection;
use super::{FAR, Mode, NEAR, Rig, Shape};
use crate::case::{Must, Step, Stop, ensure};
use polyrail_loader::abi::{ConnectionId, DeviceFlags, ListenerId, Status};
use polyrail_loader::driver::Result;
use std::net::SocketAddr;

/// One direction of a connection: each end, with its own id for the connection.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Way {
    pub from: usize,
    pub out: ConnectionId,
    pub to: usize,
    pub into: ConnectionId,
}

impl Way {
    pub fn back(self) -> Self {
        Self {
            from: self.to,
            out: self.into,
            to: self.from,
            into: self.out,
        }
    }
}

impl Rig {
    pub fn manager_only(&self) -> bool {
        let flags = self.ends[NEAR].device.flags;
        flags.contains(DeviceFlags::MANAGER_ONLY)
    }

    /// A connection from `NEAR` to `FAR` that has carried a message each way.
    pub fn link(&mut self) -> Step<Way> {
        let way = self.connect(NEAR, FAR)?;
        self.exchange(way.back(), [Shape::of(8)])?;
        Ok(way)
    }

    /// A connection that has carried one message.
    pub fn connect(&mut self, from: usize, to: usize) -> Step<Way> {
        let out = self.start_connecting(from, to)?;
        self.greet(from, out, to)
    }

    pub fn start_connecting(&mut self, from: usize, to: usize) -> Step<ConnectionId> {
        if self.manager_only() {
            let (_, address) = self.listen(to)?;
            return self.dial(from, address, None).must("dial");
        }
        let address = self.ends[to].address()?;
        self.connect_to(from, &address).must("connect")
    }

    pub fn connect_to(&mut self, from: usize, address: &[u8]) -> Result<ConnectionId> {
        self.start(from, |end, id| end.connect(id, address))
    }

    pub fn dial(
        &mut self,
        from: usize,
        remote: SocketAddr,
        local: Option<SocketAddr>,
    ) -> Result<ConnectionId> {
        self.start(from, |end, id| end.dial(id, remote, local))
    }

    fn start(
        &mut self,
        from: usize,
        call: impl FnOnce(&mut polyrail_loader::driver::Interface, ConnectionId) -> Result<()>,
    ) -> Result<ConnectionId> {
        let end = &mut self.ends[from];
        let id = end.ledger.open(None);
        end.asleep = false;
        let started = call(end.interface(), id);
        end.ledger.connection(id).open = started.is_ok();
        started.map(|()| id)
    }

    pub fn listen(&mut self, end: usize) -> Step<(ListenerId, SocketAddr)> {
        self.listeners += 1;
        let (id, ip) = (ListenerId(self.listeners), self.subject.listen_on);
        let bound = self.ends[end].interface().listen(id, (ip, 0).into());
        if let Err(error) = &bound
            && error.status() == Status::UNAVAILABLE
            && self.transport().is_encrypted()
        {
            return Err(Stop::NotApplicable(error.to_string()));
        }
        Ok((id, bound.must(&format!("listen on {ip}"))?))
    }

    /// Sends the first message of a connection, as the host always does, and sees where it lands.
    pub fn greet(&mut self, from: usize, out: ConnectionId, to: usize) -> Step<Way> {
        let mut way = Way {
            from,
            out,
            to,
            into: ConnectionId::REFUSED,
        };
        self.send(way, &Shape::of(8))?;
        self.wait("a new connection's first message", |rig| {
            rig.alive(way)?;
            let mut connections = rig.ends[to].ledger.connections.iter();
            let is_new = |it: &Connection| it.listener.is_some() && it.checked == 0;
            let found = connections.position(|it| is_new(it) && !it.inbox.is_empty());
            found.inspect(|&index| way.into = ConnectionId(index as u32));
            Ok(found.is_some())
        })?;
        self.deliver(way)?;
        Ok(way)
    }

    /// The sender's record of the connection.
    pub fn sender(&mut self, way: Way) -> &mut Connection {
        self.ends[way.from].ledger.connection(way.out)
    }

    /// Offers a message once, and says whether it was taken.
    pub fn offer(&mut self, way: Way, shape: &Shape) -> Result<bool> {
        self.messages += 1;
        self.ends[way.from].offer(way.out, shape, self.messages)
    }

    /// Offers a message until it is taken. A sender that sleeps tries again only once woken.
    pub fn send(&mut self, way: Way, shape: &Shape) -> Step {
        let call = format!("a send of {} bytes", shape.parts.iter().sum::<usize>());
        self.ends[way.from].asleep = false;
        self.wait("room to send", |rig| {
            rig.alive(way)?;
            Ok(!rig.ends[way.from].asleep && rig.offer(way, shape).must(&call)?)
        })
    }

    /// Sends messages, and waits until they have arrived and are complete.
    pub fn exchange(&mut self, way: Way, shapes: impl IntoIterator<Item = Shape>) -> Step {
        for shape in shapes {
            self.send(way, &shape)?;
        }
        self.deliver(way)
    }

    /// Sends to a peer that makes no call, until the transport pushes back or has taken a lot.
    pub fn flood(&mut self, way: Way, payload: usize) -> Step {
        let shape = Shape::of(payload.min(self.max_payload()));
        let mode = std::mem::replace(&mut self.ends[way.to].mode, Mode::Away);
        let mut refusals = 0;
        for _ in 0..(super::LONGEST / shape.parts[0]).min(2000) {
            if !self.offer(way, &shape).must("send")? {
                refusals += 1;
                self.ends[way.from].progress()?;
            }
            if refusals == 8 {
                break;
            }
        }
        self.ends[way.to].mode = mode;
        Ok(())
    }

    /// Waits until all that was sent has arrived intact, and is complete.
    pub fn deliver(&mut self, way: Way) -> Step {
        let count = self.sender(way).sent.len();
        self.receive(way, count)?;
        self.wait("the sends to complete", |rig| {
            Ok(rig.ends[way.from].ledger.pending(Some(way.out)) == 0)
        })?;
        let done = self.completed(way);
        ensure!(
            done == count,
            "send {done} arrived, but was reported failed"
        );
        Ok(())
    }

    /// Waits until the first `count` messages have arrived intact.
    pub fn receive(&mut self, way: Way, count: usize) -> Step {
        let waited = self.wait("a message", |rig| {
            let done = rig.compare(way)? >= count;
            Ok(done || rig.alive(way.back()).map(|()| false)?)
        });
        let arrived = self.sender(way.back()).checked;
        waited.map_err(|stop| match stop {
            Stop::Failed(why) => Stop::Failed(format!("{why} ({arrived} of {count} had arrived)")),
            other => other,
        })
    }

    /// Compares new arrivals with what was sent, and gives the number so far.
    pub fn compare(&mut self, way: Way) -> Step<usize> {
        while let Some(arrival) = self.sender(way.back()).inbox.pop_front() {
            let index = self.sender(way.back()).checked;
            if let Some(fault) = arrival.fault(index, &self.sender(way).sent) {
                return Err(Stop::Failed(fault));
            }
            self.sender(way.back()).checked += 1;
        }
        Ok(self.sender(way.back()).checked)
    }

    /// How many messages are bound to arrive: all up to the last one reported complete.
    pub fn completed(&self, way: Way) -> usize {
        let ledger = &self.ends[way.from].ledger;
        let mut sent = ledger.connections[way.out.0 as usize].sent.iter();
        let last =
            sent.rposition(|it| matches!(ledger.operations[it.operation].result, Some(Ok(_))));
        last.map_or(0, |index| index + 1)
    }

    /// Waits until `end` reports a connection lost.
    pub fn await_loss(&mut self, end: usize, id: ConnectionId) -> Step {
        self.wait("the connection to be reported lost", |rig| {
            Ok(rig.ends[end].ledger.connection(id).lost.is_some())
        })
    }

    /// Checks that a connection which cannot come up fails at once, or is reported lost.
    pub fn await_refusal(&mut self, from: usize, started: Result<ConnectionId>) -> Step {
        let id = match started {
            Ok(id) => id,
            Err(error) => return crate::case::explained("connect", &error),
        };
        let mut greeted = false;
        self.wait("the connection to be reported lost", |rig| {
            let end = &mut rig.ends[from];
            let lost = end.ledger.connection(id).lost.is_some();
            greeted = greeted || lost || end.offer(id, &Shape::of(8), 0).unwrap_or(true);
            Ok(lost)
        })?;
        self.ends[from].disconnect(id)
    }

    fn alive(&mut self, way: Way) -> Step {
        match &self.sender(way).lost {
            Some(reason) => Err(Stop::Failed(format!("the connection was lost: {reason}"))),
            None => Ok(()),
        }
    }
}
