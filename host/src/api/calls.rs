//! The engine's calls that start operations, each as a value that holds its arguments.

use super::slots::Origin;
use crate::raw::{Buffer, EndpointId, Engine, Started};
use crate::{ActiveOptions, Atomic, RemoteKey};

pub(super) trait Call {
    /// For a receive.
    #[inline(always)]
    fn origin(&self) -> Option<Origin> {
        None
    }

    /// The engine's `try_` call for it, which does nothing if it gives `None`.
    #[inline(always)]
    fn attempt(&self, _engine: &mut Engine, _buffer: &Buffer, _cookie: u64) -> Option<Started> {
        None
    }

    fn start(self, engine: &mut Engine, buffer: Buffer, cookie: u64) -> Started;
}

/// One that has no `try_` call.
impl<F: FnOnce(&mut Engine, Buffer, u64) -> Started> Call for F {
    fn start(self, engine: &mut Engine, buffer: Buffer, cookie: u64) -> Started {
        self(engine, buffer, cookie)
    }
}

#[inline(always)]
fn ended_if(is_done: bool, cookie: u64) -> Option<Started> {
    is_done.then(|| Started::done(cookie))
}

pub(super) struct SendTag {
    pub endpoint: EndpointId,
    pub tag: u64,
}

impl Call for SendTag {
    #[inline(always)]
    fn attempt(&self, engine: &mut Engine, buffer: &Buffer, cookie: u64) -> Option<Started> {
        ended_if(engine.try_send(self.endpoint, self.tag, buffer), cookie)
    }

    fn start(self, engine: &mut Engine, buffer: Buffer, cookie: u64) -> Started {
        engine.send(self.endpoint, self.tag, buffer, cookie)
    }
}

pub(super) struct SendSync(pub SendTag);

impl Call for SendSync {
    #[inline(always)]
    fn attempt(&self, engine: &mut Engine, buffer: &Buffer, cookie: u64) -> Option<Started> {
        engine.try_send_sync(self.0.endpoint, self.0.tag, buffer, cookie)
    }

    fn start(self, engine: &mut Engine, buffer: Buffer, cookie: u64) -> Started {
        engine.send_sync(self.0.endpoint, self.0.tag, buffer, cookie)
    }
}

pub(super) struct Receive {
    pub tag: u64,
    pub mask: u64,
}

impl Call for Receive {
    #[inline(always)]
    fn origin(&self) -> Option<Origin> {
        Some(Origin::Message)
    }

    #[inline(always)]
    fn attempt(&self, engine: &mut Engine, buffer: &Buffer, cookie: u64) -> Option<Started> {
        engine.try_receive(self.tag, self.mask, buffer, cookie)
    }

    fn start(self, engine: &mut Engine, buffer: Buffer, cookie: u64) -> Started {
        engine.receive(self.tag, self.mask, buffer, cookie)
    }
}

pub(super) struct SendActive<'a> {
    pub endpoint: EndpointId,
    pub id: u32,
    pub header: &'a [u8],
    pub options: ActiveOptions,
}

impl Call for SendActive<'_> {
    #[inline(always)]
    fn attempt(&self, engine: &mut Engine, buffer: &Buffer, cookie: u64) -> Option<Started> {
        let (endpoint, header) = (self.endpoint, self.header);
        let is_sent = engine.try_send_active(endpoint, self.id, header, buffer, self.options);
        ended_if(is_sent, cookie)
    }

    fn start(self, engine: &mut Engine, buffer: Buffer, cookie: u64) -> Started {
        let (endpoint, header) = (self.endpoint, self.header);
        engine.send_active(endpoint, self.id, header, buffer, self.options, cookie)
    }
}

pub(super) struct SendStream(pub EndpointId);

impl Call for SendStream {
    #[inline(always)]
    fn attempt(&self, engine: &mut Engine, buffer: &Buffer, cookie: u64) -> Option<Started> {
        ended_if(engine.try_send_stream(self.0, buffer), cookie)
    }

    fn start(self, engine: &mut Engine, buffer: Buffer, cookie: u64) -> Started {
        engine.send_stream(self.0, buffer, cookie)
    }
}

pub(super) struct ReceiveStream {
    pub endpoint: EndpointId,
    pub wait_all: bool,
}

impl Call for ReceiveStream {
    #[inline(always)]
    fn origin(&self) -> Option<Origin> {
        Some(Origin::Stream(self.endpoint))
    }

    #[inline(always)]
    fn attempt(&self, engine: &mut Engine, buffer: &Buffer, cookie: u64) -> Option<Started> {
        engine.try_receive_stream(self.endpoint, buffer, self.wait_all, cookie)
    }

    fn start(self, engine: &mut Engine, buffer: Buffer, cookie: u64) -> Started {
        engine.receive_stream(self.endpoint, buffer, self.wait_all, 1, cookie)
    }
}

/// A place in a peer's memory.
#[derive(Clone, Copy)]
pub(super) struct Target<'a> {
    pub endpoint: EndpointId,
    pub key: &'a RemoteKey,
    pub address: u64,
}

pub(super) struct Put<'a>(pub Target<'a>);

impl Call for Put<'_> {
    #[inline(always)]
    fn attempt(&self, engine: &mut Engine, buffer: &Buffer, cookie: u64) -> Option<Started> {
        let to = self.0;
        let is_put = engine.try_put(to.endpoint, buffer, to.address, to.key);
        ended_if(is_put, cookie)
    }

    fn start(self, engine: &mut Engine, buffer: Buffer, cookie: u64) -> Started {
        engine.put(self.0.endpoint, buffer, self.0.address, self.0.key, cookie)
    }
}

pub(super) struct Get<'a>(pub Target<'a>);

impl Call for Get<'_> {
    #[inline(always)]
    fn attempt(&self, engine: &mut Engine, buffer: &Buffer, cookie: u64) -> Option<Started> {
        engine.try_get(self.0.endpoint, buffer, self.0.address, self.0.key, cookie)
    }

    fn start(self, engine: &mut Engine, buffer: Buffer, cookie: u64) -> Started {
        engine.get(self.0.endpoint, buffer, self.0.address, self.0.key, cookie)
    }
}

pub(super) struct Apply<'a, const FETCH: bool>(pub Target<'a>, pub Atomic);

impl<const FETCH: bool> Call for Apply<'_, FETCH> {
    #[inline(always)]
    fn attempt(&self, engine: &mut Engine, _: &Buffer, cookie: u64) -> Option<Started> {
        let Self(to, atomic) = *self;
        engine.try_atomic(to.endpoint, atomic, FETCH, to.address, to.key, cookie)
    }

    fn start(self, engine: &mut Engine, _: Buffer, cookie: u64) -> Started {
        let Self(to, atomic) = self;
        engine.atomic(to.endpoint, atomic, FETCH, to.address, to.key, cookie)
    }
}

pub(super) struct Flush(pub EndpointId);

impl Call for Flush {
    #[inline(always)]
    fn attempt(&self, engine: &mut Engine, _: &Buffer, cookie: u64) -> Option<Started> {
        engine.try_flush(self.0, cookie)
    }

    fn start(self, engine: &mut Engine, _: Buffer, cookie: u64) -> Started {
        engine.flush(self.0, cookie)
    }
}
