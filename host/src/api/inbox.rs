//! Active messages that are taken from a queue, in place of a handler.

use super::core::{Core, Handle, Topic};
use super::mode::{Local, Mode};
use super::waiting::Patience;
use super::{ActiveMessage, Worker};
use crate::{Error, Result};
use std::task::{Context, Poll, Waker};
use std::{fmt, future::poll_fn};

/// The active messages sent to one id, in order. With the feature `futures` it is a `Stream`.
///
/// ```
/// # #[tokio::main] async fn main() -> polyrail::Result<()> {
/// let worker = polyrail::Worker::on_tokio()?;
/// let inbox = worker.inbox(1, 1)?;
/// let endpoint = worker.connect(worker.address())?;
/// endpoint.send_active(1, b"head", "body", Default::default()).await?;
/// let message = inbox.next().await.unwrap();
/// assert_eq!(message.receive_vec(1024).await?.buffer, b"body");
/// # Ok(()) }
/// ```
///
/// Messages that wait here count against `unexpected.budget`. Once that is spent, a sender keeps its
/// payload, and its send ends only when the message is taken. Dropping the inbox drops its messages.
pub struct Inbox<M: Mode = Local> {
    core: Handle<M>,
    id: u32,
}

pub(super) fn taken(id: u32) -> Error {
    Error::invalid(format!(
        "active messages to id {id} have a taker; remove that handler or drop that inbox first"
    ))
}

impl<M: Mode> Worker<M> {
    /// Queues the active messages sent to `id`, with their data aligned to a power of two. It fails
    /// if the id has a handler or an inbox.
    pub fn inbox(&self, id: u32, alignment: usize) -> Result<Inbox<M>> {
        self.core.peek(|core| {
            if core.inboxes.contains_key(&id) || core.handlers.messages.contains(id) {
                return Err(taken(id));
            }
            core.engine.accept_active(id, alignment)?;
            core.inboxes.insert(id, Default::default());
            Ok(())
        })?;
        let core = self.core.clone();
        Ok(Inbox { core, id })
    }
}

impl<M: Mode> Inbox<M> {
    /// The next message, if one has come. This does not progress the worker.
    pub fn try_next(&self) -> Option<ActiveMessage<M>> {
        self.core.peek(|core| self.check(core, None))?
    }

    /// Progresses the worker until a message comes, or gives `None` once the worker has gone.
    pub fn next_blocking(&self) -> Option<ActiveMessage<M>> {
        let check = |core: &mut Core<M>, waker: Option<&Waker>| self.check(core, waker);
        self.core.block(Patience::ENDLESS, check)?
    }

    /// The next message, or `None` once the worker has gone. Dropping the future loses no message.
    pub async fn next(&self) -> Option<ActiveMessage<M>> {
        poll_fn(|context| self.poll(context)).await
    }

    fn poll(&self, context: &mut Context<'_>) -> Poll<Option<ActiveMessage<M>>> {
        let check = |core: &mut Core<M>, waker: Option<&Waker>| self.check(core, waker);
        self.core.poll_fairly(context, check)
    }

    fn check(&self, core: &mut Core<M>, waker: Option<&Waker>) -> Option<Option<ActiveMessage<M>>> {
        while let Some(id) = core.inboxes.get_mut(&self.id)?.pop_front() {
            if let found @ Some(_) = ActiveMessage::new(&self.core, &mut core.engine, id) {
                return Some(found);
            }
        }
        core.subscribe(Topic::Messages(self.id), waker);
        core.closed.then_some(None)
    }
}

#[cfg(feature = "futures")]
impl<M: Mode> futures_core::Stream for Inbox<M> {
    type Item = ActiveMessage<M>;

    fn poll_next(
        self: std::pin::Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Self::Item>> {
        self.poll(context)
    }
}

impl<M: Mode> Drop for Inbox<M> {
    fn drop(&mut self) {
        self.core.with(|core| {
            core.engine.ignore_active(self.id);
            core.publish(Topic::Messages(self.id));
            for message in core.inboxes.remove(&self.id).unwrap_or_default() {
                core.engine.drop_unhandled(message);
            }
        });
    }
}

impl<M: Mode> fmt::Debug for Inbox<M> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Inbox").field(&self.id).finish()
    }
}
