//! Buffered puts, which land as late as they may, and the list of stalled connections.

use crate::interface::{Deferred, SimInterface};
use crate::memory::{Action, Request, remote};
use crate::network::lock;
use crate::transport::Sim;
use polyrail_plugin_api::optional::{Access, Buffered, BufferedInfo, Flush, Stalls, Transfer};
use polyrail_plugin_api::{ConnectionId, Error, Result, Sent};

impl SimInterface {
    fn buffered(
        &mut self,
        action: Action,
        length: usize,
        (key, address): (&[u8], u64),
    ) -> Result<Request> {
        if self.dice.hit(self.behaviour.decline) {
            return Err(Error::unavailable("it declines"));
        }
        let access = match action {
            Action::BufferedPut(_) => Access::REMOTE_WRITE,
            _ => Access::REMOTE_READ,
        };
        Ok(Request {
            device: self.device,
            far_device: self.device,
            length,
            supported: (1..=self.behaviour.buffered.max_length).contains(&length),
            remote: remote(key, address, access),
            action,
        })
    }
}

impl Buffered for Sim<true> {
    fn buffered_info(&self, _: usize) -> BufferedInfo {
        self.behaviour.buffered
    }

    fn put_buffered(
        interface: &mut SimInterface,
        id: ConnectionId,
        bytes: &[u8],
        address: u64,
        key: &[u8],
    ) -> Result<Sent> {
        let request = interface.buffered(
            Action::BufferedPut(bytes.into()),
            bytes.len(),
            (key, address),
        )?;
        interface.start(id, request, || unreachable!("it keeps no token"))
    }

    fn get_buffered(
        interface: &mut SimInterface,
        id: ConnectionId,
        transfer: Transfer<'_>,
    ) -> Result<Sent> {
        let there = (transfer.remote_key, transfer.remote_address);
        let request = interface.buffered(
            Action::BufferedGet(transfer.local as usize),
            transfer.length,
            there,
        )?;
        interface.start(id, request, || transfer.defer())
    }

    fn flush(interface: &mut SimInterface, id: ConnectionId, flush: Flush<'_>) -> Result<Sent> {
        let connection = interface.connections.get(id)?;
        if let Some(reason) = lock(&interface.network).wires[&connection.wire].ended {
            return Err(Error::unreachable(reason));
        }
        if interface.dice.hit(interface.behaviour.would_block) {
            return Ok(Sent::WouldBlock);
        }
        if !connection.landing.is_empty() || interface.dice.hit(interface.behaviour.defer) {
            connection.accesses.push(Deferred::Flush(flush.defer()));
        }
        Ok(Sent::Taken)
    }
}

impl Stalls for SimInterface {
    fn stalled(&mut self, each: impl FnMut(ConnectionId)) {
        if self.behaviour.tells_stalls && lock(&self.network).stalled.contains(&self.device) {
            self.connections.ids().into_iter().for_each(each);
        }
    }

    fn give_up(&mut self, id: ConnectionId) {
        if let Ok(connection) = self.connections.get(id)
            && let Some(wire) = lock(&self.network).wires.get_mut(&connection.wire)
        {
            // The peer may be placing the first.
            wire.queues[1 - connection.side].truncate(1);
        }
    }
}
