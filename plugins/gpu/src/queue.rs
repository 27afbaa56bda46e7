//! One worker's copies: a stream for each context and direction, so that directions overlap.

use crate::{Driver, Owner};
use polyrail_plugin_api::Result;
use polyrail_plugin_api::device_memory::{CopyQueue, DeviceCopy, Direction, Token};
use std::{collections::VecDeque, sync::Arc};

pub(crate) struct Queue<D: Driver> {
    driver: Arc<D>,
    streams: Vec<Stream<D>>,
}

struct Stream<D: Driver> {
    driver: Arc<D>,
    owner: Owner,
    direction: Direction,
    stream: D::Stream,
    running: VecDeque<(D::Event, Token)>,
    spare: Vec<D::Event>,
}

impl<D: Driver> Queue<D> {
    pub(crate) fn new(driver: Arc<D>) -> Self {
        Self {
            driver,
            streams: Vec::new(),
        }
    }

    fn stream(&mut self, owner: Owner, direction: Direction) -> Result<&mut Stream<D>> {
        let is_it = |stream: &Stream<D>| (stream.owner, stream.direction) == (owner, direction);
        if let Some(index) = self.streams.iter().position(is_it) {
            return Ok(&mut self.streams[index]);
        }
        let driver = self.driver.clone();
        // Forget the streams of contexts that the application has ended.
        self.streams.retain(|stream| {
            !stream.running.is_empty() || driver.within(stream.owner, || Ok(())).is_ok()
        });
        let index = self.streams.len();
        self.streams.push(Stream {
            stream: driver.within(owner, || driver.create_stream())?,
            driver,
            owner,
            direction,
            running: VecDeque::new(),
            spare: Vec::new(),
        });
        Ok(&mut self.streams[index])
    }
}

impl<D: Driver> CopyQueue for Queue<D> {
    unsafe fn copy(&mut self, copy: &DeviceCopy) -> Result<()> {
        let owner = self.driver.owner_of(&copy.extent)?;
        let Stream {
            driver,
            stream,
            running,
            spare,
            ..
        } = self.stream(owner, copy.direction)?;
        driver.within(owner, || {
            let event = spare.pop().map_or_else(|| driver.create_event(), Ok)?;
            // SAFETY: the caller keeps both ranges until the token comes back, and a copy that
            // will give none is waited for below.
            let started = unsafe { driver.copy(*stream, copy) }.and_then(|()| {
                driver.record(*stream, event).inspect_err(|_| {
                    let _ = driver.synchronize(*stream);
                })
            });
            match started {
                Ok(()) => running.push_back((event, copy.token)),
                Err(_) => spare.push(event),
            }
            started
        })
    }

    fn poll(&mut self) -> Option<(Token, Result<()>)> {
        self.streams.iter_mut().find_map(Stream::poll)
    }
}

impl<D: Driver> Stream<D> {
    fn poll(&mut self) -> Option<(Token, Result<()>)> {
        let &(event, token) = self.running.front()?;
        let passed = self
            .driver
            .within(self.owner, || self.driver.has_passed(event));
        if passed == Ok(false) {
            return None;
        }
        self.running.pop_front();
        self.spare.push(event);
        Some((token, passed.map(drop)))
    }
}

impl<D: Driver> Drop for Stream<D> {
    fn drop(&mut self) {
        self.spare
            .extend(self.running.drain(..).map(|(event, _)| event));
        // A context that fails here has ended or is broken, and runs nothing any more.
        let _ = self.driver.within(self.owner, || {
            let _ = self.driver.synchronize(self.stream);
            // SAFETY: this is the last use of the stream and its events.
            unsafe { self.driver.destroy(self.stream, &self.spare) }
        });
    }
}
