//! Deciding when a plugin may touch the memory that the host lent it.
//!
//! The host takes a buffer back when its token returns, but also when it has disconnected the
//! connection, or when the interface has panicked. A plugin can keep a `Held` or a `Placement`
//! beyond either, so owning one is not enough. It must also show that a call into the interface is
//! running, which never happens after a panic, and that the connection is still the same one.

use crate::abi::Token;
use crate::{Completion, ConnectionId, Error, Result};
use std::sync::atomic::{AtomicU64, Ordering};
use std::{cell::Cell, marker::PhantomData};

/// Tells an interface's current operations from those of others, and of its past connections.
#[derive(Debug)]
pub(crate) struct Identity {
    interface: u64,
    /// How often each connection id has been disconnected. Ids past the end never were.
    generations: Vec<u64>,
}

impl Identity {
    pub(crate) fn new() -> Self {
        static OPENED: AtomicU64 = AtomicU64::new(0);
        Self {
            interface: OPENED.fetch_add(1, Ordering::Relaxed),
            generations: Vec::new(),
        }
    }

    #[inline(always)]
    pub(crate) fn call(&self) -> Call<'_> {
        Call {
            identity: self,
            thread: PhantomData,
        }
    }

    /// Revokes the operations that the plugin still has on a connection.
    pub(crate) fn revoke(&mut self, connection: ConnectionId) -> Result<()> {
        let index = connection.0 as usize;
        let missing = (index + 1).saturating_sub(self.generations.len());
        self.generations
            .try_reserve(missing)
            .map_err(|_| Error::broken("out of memory while closing a connection"))?;
        self.generations.extend(std::iter::repeat_n(0, missing));
        self.generations[index] += 1;
        Ok(())
    }

    #[inline]
    fn generation(&self, connection: ConnectionId) -> u64 {
        *self.generations.get(connection.0 as usize).unwrap_or(&0)
    }
}

/// Proof that the host is calling an interface, and so is keeping the memory that it lent.
///
/// [`Events::call`](crate::Events::call) and [`Message::call`](crate::Message::call) give one.
/// Neither it nor the bytes that it unlocks can outlast that call:
///
/// ```compile_fail,E0521
/// # use polyrail_plugin_api::Message;
/// fn send(message: Message<'_>) {
///     let (call, held) = (message.call(), message.hold());
///     let part = Box::leak(Box::new(held)).parts(call).next();
///     std::thread::spawn(move || drop(part));
/// }
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    identity: &'a Identity,
    /// Keeps it on the thread of the call, as the events are.
    thread: PhantomData<*const ()>,
}

impl Call<'_> {
    #[inline]
    pub(crate) fn completion(self, connection: ConnectionId, token: Token) -> Completion {
        Completion {
            token,
            interface: self.identity.interface,
            connection,
            generation: self.identity.generation(connection),
        }
    }

    /// Whether the host still waits for an operation.
    #[inline]
    pub(crate) fn awaits(self, operation: &Completion) -> bool {
        // Another worker's token would name, and so free, the wrong buffer.
        assert!(
            operation.interface == self.identity.interface,
            "the operation belongs to another interface"
        );
        operation.generation == self.identity.generation(operation.connection)
    }

    /// Panics unless the host still lends an operation's memory.
    #[inline]
    pub(crate) fn check_lent(self, operation: &Completion) {
        assert!(
            self.awaits(operation),
            "the buffer's connection was disconnected; `disconnect` must hand back what it holds"
        );
    }
}

/// Records whether plugin code kept an operation's token, so the shim need not trust its word.
pub(crate) struct Deferral<'a> {
    pub(crate) call: Call<'a>,
    connection: ConnectionId,
    taken: Cell<bool>,
}

impl<'a> Deferral<'a> {
    #[inline]
    pub(crate) fn new(call: Call<'a>, connection: ConnectionId) -> Self {
        Self {
            call,
            connection,
            taken: Cell::new(false),
        }
    }

    #[inline]
    pub(crate) fn take(&self, token: Token) -> Completion {
        self.taken.set(true);
        self.call.completion(self.connection, token)
    }

    #[inline]
    pub(crate) fn was_taken(&self) -> bool {
        self.taken.get()
    }
}
