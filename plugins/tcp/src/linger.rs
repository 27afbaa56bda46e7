//! Sockets that are disconnected, but whose last bytes the peer's machine has yet to take.
//!
//! Closing a socket that has or later gets unread input resets the connection and throws away its
//! send queue. So it stays open, and its input is discarded, until that queue is empty.

use crate::descriptor::Descriptor;
use crate::liveness::{Patience, Watch};
use crate::poller::{Poller, Source};
use crate::sys;
use polyrail_plugin_api::{LogLevel, log};
use rustix::event::{PollFd, PollFlags, Timespec, epoll::EventFlags, poll};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, Shutdown};
use std::collections::BTreeMap;
use std::os::fd::{AsFd, RawFd};
use std::time::{Duration, Instant};

#[derive(Default)]
pub struct Lingering(BTreeMap<RawFd, (Descriptor, Watch)>);

/// Discards some input, and says whether closing the socket now loses nothing.
fn is_settled(socket: &Descriptor) -> bool {
    let mut sink = [std::mem::MaybeUninit::uninit(); 32 << 10];
    for _ in 0..32 {
        match net::recv(socket, &mut sink, RecvFlags::empty()) {
            Ok((_, 1..)) => {}
            Err(Errno::AGAIN) => break,
            // The peer has disconnected too, and wants nothing more.
            _ => return true,
        }
    }
    // The end of the stream counts as a byte, and a reset says as much.
    !matches!(sys::unacknowledged(socket.as_fd()), Ok(2..))
}

impl Lingering {
    /// Ends the stream, and keeps the socket if it has to.
    pub fn add(&mut self, socket: Descriptor, watch: Watch, poller: &Poller) {
        if net::shutdown(&socket, Shutdown::Write).is_ok() && !is_settled(&socket) {
            // If this fails, ticks still drain it.
            let _ = poller.add(&socket, Source::Lingering(socket.number()), EventFlags::IN);
            self.0.insert(socket.number(), (socket, watch));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn drain(&mut self, number: RawFd, poller: &Poller) {
        if let Some((socket, _)) = self.0.get(&number)
            && is_settled(socket)
        {
            poller.remove(socket);
            self.0.remove(&number);
        }
    }

    /// Closes the sockets that have settled or whose link is cut.
    pub fn tick(&mut self, patience: Patience, poller: &Poller) {
        let now = Instant::now();
        self.0.retain(|_, (socket, watch)| {
            let over = is_settled(socket) || watch.is_cut(socket.as_fd(), now, patience);
            if over {
                poller.remove(socket);
            }
            !over
        });
    }

    /// Waits until every socket has settled, for at most `limit`.
    pub fn finish(self, limit: Duration) {
        // No event tells of an empty send queue.
        const RECHECK: Timespec = Timespec {
            tv_sec: 0,
            tv_nsec: 1_000_000,
        };
        let start = Instant::now();
        let mut sockets = Vec::from_iter(self.0.into_values().map(|(socket, _)| socket));
        loop {
            sockets.retain(|socket| !is_settled(socket));
            if sockets.is_empty() {
                return;
            }
            if start.elapsed() >= limit {
                let count = sockets.len();
                let line = format!(
                    "tcp: closing {count} connections whose peers have not taken the last bytes after {limit:?}; raise tcp.linger if they are only slow"
                );
                return log(LogLevel::WARN, line);
            }
            let inputs = sockets.iter().map(|it| PollFd::new(it, PollFlags::IN));
            let _ = poll(&mut Vec::from_iter(inputs), Some(&RECHECK));
        }
    }
}
