//! Puts, gets and atomics.

use super::{Buffer, EndpointId, Engine, Started};
use crate::proto::{atomic, rma};
use crate::{Atomic, RemoteKey, Result};

impl crate::Context {
    /// As [`Engine::remote_key`], where there is no worker yet.
    pub fn remote_key(&self, packed: &[u8]) -> Result<RemoteKey> {
        RemoteKey::unpack(self, packed)
    }
}

impl Engine {
    /// Reads a key that a peer packed. It serves any endpoint to that peer's context.
    pub fn remote_key(&self, packed: &[u8]) -> Result<RemoteKey> {
        RemoteKey::unpack(self.context(), packed)
    }

    /// Writes to `address` in the peer's process. It ends when the buffer may be used again; a
    /// flush says that the bytes are in place, or that the owner had released the memory.
    #[inline]
    pub fn put(
        &mut self,
        endpoint: EndpointId,
        buffer: Buffer,
        address: u64,
        key: &RemoteKey,
        cookie: u64,
    ) -> Started {
        match self.first_step(
            #[inline(always)]
            |worker| rma::try_put(&mut worker.tx(), endpoint, &buffer, address, key),
        ) {
            Some(()) => Started::done(cookie),
            None => self.start(cookie, |tx| {
                rma::put(tx, endpoint, buffer, (key, address), cookie)
            }),
        }
    }

    /// Does a put that takes plain instructions or a short message, and says whether it did.
    #[inline(always)]
    pub fn try_put(
        &mut self,
        endpoint: EndpointId,
        buffer: &Buffer,
        address: u64,
        key: &RemoteKey,
    ) -> bool {
        self.at_once(
            #[inline(always)]
            |worker| rma::try_put(&mut worker.tx(), endpoint, buffer, address, key),
        )
        .is_some()
    }

    /// Fills the buffer from `address` in the peer's process.
    #[inline]
    pub fn get(
        &mut self,
        endpoint: EndpointId,
        buffer: Buffer,
        address: u64,
        key: &RemoteKey,
        cookie: u64,
    ) -> Started {
        self.first_step(
            #[inline(always)]
            |worker| rma::try_get(&mut worker.tx(), endpoint, &buffer, (key, address), cookie),
        )
        .unwrap_or_else(|| {
            self.start(cookie, |tx| {
                rma::get(tx, endpoint, buffer, (key, address), cookie)
            })
        })
    }

    /// Starts a get that takes plain instructions or a short message.
    #[inline(always)]
    pub fn try_get(
        &mut self,
        endpoint: EndpointId,
        buffer: &Buffer,
        address: u64,
        key: &RemoteKey,
        cookie: u64,
    ) -> Option<Started> {
        self.at_once(
            #[inline(always)]
            |worker| rma::try_get(&mut worker.tx(), endpoint, buffer, (key, address), cookie),
        )
    }

    /// Applies an atomic to the word at `address`. With `fetch`, it ends with the word's earlier
    /// value; without, it may end before it is applied, as a put does.
    #[inline]
    pub fn atomic(
        &mut self,
        endpoint: EndpointId,
        atomic: Atomic,
        fetch: bool,
        address: u64,
        key: &RemoteKey,
        cookie: u64,
    ) -> Started {
        let (how, there) = ((atomic, fetch), (key, address));
        self.first_step(
            #[inline(always)]
            |worker| atomic::try_start(&mut worker.tx(), endpoint, how, there, cookie),
        )
        .unwrap_or_else(|| self.start(cookie, |tx| atomic::start(tx, endpoint, how, there, cookie)))
    }

    /// Starts an atomic that takes a plain instruction or a short message.
    #[inline(always)]
    pub fn try_atomic(
        &mut self,
        endpoint: EndpointId,
        atomic: Atomic,
        fetch: bool,
        address: u64,
        key: &RemoteKey,
        cookie: u64,
    ) -> Option<Started> {
        let (how, there) = ((atomic, fetch), (key, address));
        self.at_once(
            #[inline(always)]
            |worker| atomic::try_start(&mut worker.tx(), endpoint, how, there, cookie),
        )
    }

    /// Orders the worker's one-sided operations: on each endpoint, those started so far take effect
    /// before any started later. A message never overtakes an earlier put, with or without it.
    #[inline]
    pub fn fence(&mut self) {
        self.enter(|worker| rma::fence(&mut worker.rx), drop);
    }
}
