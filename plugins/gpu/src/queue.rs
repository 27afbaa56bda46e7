//! One worker's copies: a stream for each context and direction, so that directions overlap.
//!
//! A call to the driver and an event each cost more than a short copy does. So short copies wait for
//! the next poll, and all that have gathered by then go as one batch under one event.

use crate::{Driver, Owner};
use polyrail_plugin_api::Result;
use polyrail_plugin_api::device_memory::{CopyQueue, DeviceCopy, Direction, Token};
use std::{collections::VecDeque, sync::Arc};

/// A copy this long starts at once: one to or from the host, and one between GPUs.
const LONG_COPY: (usize, usize) = (256 << 10, 4 << 20);
const LONGEST_BATCH: usize = 4096;

type Outcome = (Token, Result<()>);

pub(crate) struct Queue<D: Driver> {
    driver: Arc<D>,
    streams: Vec<Stream<D>>,
    /// Copies that have not started, in lists that each share a stream.
    batches: Vec<Vec<DeviceCopy>>,
    ended: VecDeque<Outcome>,
}

struct Stream<D: Driver> {
    driver: Arc<D>,
    owner: Owner,
    direction: Direction,
    stream: D::Stream,
    /// Each batch's event, and how many of `started` it ends.
    running: VecDeque<(D::Event, usize)>,
    /// The tokens of those batches, each with the driver's answer to its copy.
    started: VecDeque<Outcome>,
    spare: Vec<D::Event>,
}

impl<D: Driver> Queue<D> {
    pub(crate) fn new(driver: Arc<D>) -> Self {
        Self {
            driver,
            streams: Vec::new(),
            batches: Vec::new(),
            ended: VecDeque::new(),
        }
    }

    fn stream(&mut self, copy: &DeviceCopy) -> Result<&mut Stream<D>> {
        let (owner, direction) = (self.driver.owner_of(&copy.extent)?, copy.direction);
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
            started: VecDeque::new(),
            spare: Vec::new(),
        });
        Ok(&mut self.streams[index])
    }

    fn start_batches(&mut self) {
        while let Some(batch) = self.batches.pop() {
            if let Err(error) = self.stream(&batch[0]).and_then(|it| it.start(&batch)) {
                let failed = batch.iter().map(|copy| (copy.token, Err(error.clone())));
                self.ended.extend(failed);
            }
        }
    }
}

impl<D: Driver> CopyQueue for Queue<D> {
    unsafe fn copy(&mut self, copy: &DeviceCopy) -> Result<()> {
        let stream_of =
            |copy: &DeviceCopy| (copy.extent.device, copy.extent.context, copy.direction);
        let mut batches = self.batches.iter();
        let index = batches.position(|batch| stream_of(&batch[0]) == stream_of(copy));
        let index = index.unwrap_or_else(|| {
            self.batches.push(Vec::new());
            self.batches.len() - 1
        });
        self.batches[index].push(*copy);
        let long = match copy.direction {
            Direction::ON_DEVICE => LONG_COPY.1,
            _ => LONG_COPY.0,
        };
        if copy.length >= long || self.batches[index].len() == LONGEST_BATCH {
            self.start_batches();
        }
        Ok(())
    }

    fn poll(&mut self) -> Option<Outcome> {
        if self.ended.is_empty() {
            self.start_batches();
            for stream in &mut self.streams {
                stream.collect(&mut self.ended);
            }
        }
        self.ended.pop_front()
    }
}

impl<D: Driver> Drop for Queue<D> {
    fn drop(&mut self) {
        self.start_batches();
    }
}

impl<D: Driver> Stream<D> {
    /// After a failure, none of the copies is running.
    fn start(&mut self, batch: &[DeviceCopy]) -> Result<()> {
        let (driver, stream) = (&self.driver, self.stream);
        driver.within(self.owner, || {
            let event = self.spare.pop().map_or_else(|| driver.create_event(), Ok)?;
            let earlier = self.started.len();
            // SAFETY: the host keeps each copy's ranges until its token comes back, which is after
            // the event or, if that fails, after the wait below.
            unsafe {
                // Where a batch is refused, single copies tell the bad ones from the rest.
                let added = batch.len() > 1 && driver.copy_batch(stream, batch);
                let add = |copy| {
                    if added {
                        Ok(())
                    } else {
                        driver.copy(stream, copy)
                    }
                };
                self.started
                    .extend(batch.iter().map(|copy| (copy.token, add(copy))));
            }
            let recorded = driver.record(stream, event);
            if recorded.is_ok() {
                self.running.push_back((event, batch.len()));
            } else {
                let _ = driver.synchronize(stream);
                self.started.truncate(earlier);
                self.spare.push(event);
            }
            recorded
        })
    }

    /// Adds the oldest batch to `ended`, if it is over.
    fn collect(&mut self, ended: &mut VecDeque<Outcome>) {
        let Some(&(event, count)) = self.running.front() else {
            return;
        };
        let driver = &self.driver;
        let passed = driver.within(self.owner, || driver.has_passed(event));
        if passed == Ok(false) {
            return;
        }
        self.running.pop_front();
        self.spare.push(event);
        let ran = passed.map(drop);
        let batch = self.started.drain(..count);
        ended.extend(batch.map(|(token, added)| (token, added.and_then(|()| ran.clone()))));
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
