//! The thread that answers other processes, and that notices what has been freed on either side.
#![forbid(unsafe_code)]

use super::Tables;
use super::socket::{MOST_TICKETS, Message, Socket};
use crate::{Driver, Owner, lock, threads};
use polyrail_plugin_api::{Context, Error, Result};
use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// An exporter notices a free within one tick, and its importers within one more.
const TICK: Duration = Duration::from_millis(150);

pub(super) struct Service<D: Driver> {
    server: Arc<Server<D>>,
    threads: Vec<JoinHandle<()>>,
    /// A forked child does not have the threads.
    process: u32,
}

struct Server<D: Driver> {
    tables: Arc<Tables<D>>,
    socket: Socket,
    stop: AtomicBool,
}

impl<D: Driver> Service<D> {
    pub fn start(tables: &Arc<Tables<D>>) -> Result<Self> {
        let socket = Socket::bind(polyrail_plugin_kit::nonce()?);
        let server = Arc::new(Server {
            tables: tables.clone(),
            socket: socket.context("cannot open a socket for sharing GPU memory")?,
            stop: AtomicBool::new(false),
        });
        let mut service = Self {
            server: server.clone(),
            threads: Vec::new(),
            process: std::process::id(),
        };
        let closer = tables.closer.clone();
        (service.threads).push(threads::spawn("polyrail-ipc", move || server.run())?);
        (service.threads).push(threads::spawn("polyrail-close", move || closer.run())?);
        Ok(service)
    }

    pub fn socket(&self) -> u64 {
        self.server.socket.name
    }
}

impl<D: Driver> Drop for Service<D> {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            return self.threads.drain(..).for_each(std::mem::forget);
        }
        self.server.stop.store(true, SeqCst);
        self.server.socket.interrupt();
        self.server.tables.closer.stop();
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

impl<D: Driver> Server<D> {
    fn run(&self) {
        let mut due = Instant::now() + TICK;
        while !self.stop.load(SeqCst) {
            let left = due.saturating_duration_since(Instant::now());
            if left.is_zero() {
                threads::unless_exiting(|| self.tick());
                due = Instant::now() + TICK;
            } else if let Some((sender, message)) = self.socket.receive(left) {
                threads::unless_exiting(|| self.answer(sender, message));
            }
        }
    }

    fn tick(&self) {
        let Tables {
            driver,
            exports,
            imports,
            ..
        } = &*self.tables;
        let mut freed = lock(exports).extents();
        freed.retain(|extent| !driver.is_live(extent));
        lock(exports).tick(&freed);
        lock(imports).tick(|socket, tickets| {
            let check = |some: &[u64]| {
                self.socket
                    .send(socket, &Message::Check(some.to_vec()), None)
            };
            let sent = tickets.chunks(MOST_TICKETS).try_for_each(check);
            sent.map_or_else(|error| error.kind() == ErrorKind::WouldBlock, |()| true)
        });
    }

    fn answer(&self, sender: u64, message: Message) {
        let Tables {
            driver, exports, ..
        } = &*self.tables;
        let answer = match message {
            Message::Open(ticket) => {
                let extent = lock(exports).extent_of(ticket);
                let opened = match extent.filter(|extent| driver.is_live(extent)) {
                    Some(extent) => driver.within(Owner::of_device(extent.device), || {
                        driver.shareable(&extent)
                    }),
                    None => Err(Error::invalid("the GPU memory was freed")),
                };
                Message::Opened(opened.map_err(|error| error.message().to_owned()))
            }
            Message::Check(mut tickets) => {
                let exports = lock(exports);
                tickets.retain(|&ticket| !exports.honours(ticket));
                Message::Gone(tickets)
            }
            Message::Gone(tickets) => return lock(&self.tables.imports).hear(sender, tickets),
            Message::Opened(_) => return,
        };
        // Whoever misses an answer asks again, or goes through host memory.
        let _ = self.socket.send(sender, &answer, None);
    }
}
