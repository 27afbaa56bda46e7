//! Sockets that are disconnected, but whose last bytes the peer's machine has yet to take.
//!
//! Closing a socket that has or later gets unread input resets the connection and throws away its
//! send queue. So it stays open, and its input is discarded, until that queue is empty.

use crate::liveness::{Patience, Watch};
use crate::poller::{Poller, Source};
use crate::{options::Options, socket::plain, sys};
use polyrail_plugin_api::{LogLevel, log};
use polyrail_plugin_kit::Descriptor;
use rustix::event::{PollFd, PollFlags, epoll::EventFlags, poll};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, Shutdown};
use std::collections::{BTreeMap, HashSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::time::{Duration, Instant};

const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Lingering(BTreeMap<RawFd, (Descriptor, Watch)>);

/// Discards some input, and says whether closing the socket now loses nothing.
fn is_settled(socket: BorrowedFd) -> bool {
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
    !matches!(sys::unacknowledged(socket), Ok(2..))
}

impl Lingering {
    /// Ends the stream, and keeps the socket if it has to.
    pub fn add(&mut self, socket: Descriptor, watch: Watch, poller: &Poller) {
        if net::shutdown(&socket, Shutdown::Write).is_ok() && !is_settled(socket.as_fd()) {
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
            && is_settled(socket.as_fd())
        {
            poller.remove(socket);
            self.0.remove(&number);
        }
    }

    /// Closes the sockets that have settled or whose link is cut.
    pub fn tick(&mut self, patience: Patience, poller: &Poller) {
        let now = Instant::now();
        Descriptor::close_orphans(is_settled);
        self.0.retain(|_, (socket, watch)| {
            let over = is_settled(socket.as_fd()) || watch.is_cut(socket.as_fd(), now, patience);
            if over {
                poller.remove(socket);
            }
            !over
        });
    }

    /// Waits until every socket has settled or its link is cut, for at most `tcp.linger`.
    ///
    /// Two sides that close at once do not wait for each other: each reads on to the other's end of
    /// stream, which settles the socket.
    pub fn finish(self, options: &Options) {
        let (start, patience) = (Instant::now(), options.patience);
        let mut sockets = orphan_those_within_this_process(self.0.into_values());
        Descriptor::close_orphans(is_settled);
        let mut last_tick = start;
        loop {
            sockets.retain(|(socket, _)| !is_settled(socket.as_fd()));
            let (now, before) = (Instant::now(), sockets.len());
            if now - last_tick >= patience.tick {
                last_tick = now;
                sockets.retain_mut(|(socket, watch)| !watch.is_cut(socket.as_fd(), now, patience));
            }
            if sockets.len() < before {
                warn(
                    options,
                    before - sockets.len(),
                    "their machines do not answer",
                );
            }
            if sockets.is_empty() {
                return;
            }
            if now - start >= options.linger {
                let module = options.module;
                let cause = format!(
                    "{module}.linger has passed; remove that setting if they are only slow"
                );
                return warn(options, sockets.len(), &cause);
            }
            // No event tells of an empty send queue.
            let pause = ((now - start) / 8).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            let inputs = sockets.iter().map(|it| PollFd::new(&it.0, PollFlags::IN));
            let _ = poll(&mut Vec::from_iter(inputs), pause.try_into().ok().as_ref());
        }
    }
}

fn warn(options: &Options, count: usize, cause: &str) {
    let module = options.module;
    let line =
        format!("{module}: the peers of {count} connections lack the last bytes sent: {cause}");
    log(LogLevel::WARN, line);
}

/// A socket's own address and, unless it listens, its peer's.
fn ends(socket: BorrowedFd) -> Option<(SocketAddr, Option<SocketAddr>)> {
    let own = net::getsockname(socket).and_then(plain).ok()?;
    match net::getpeername(socket) {
        Ok(Some(peer)) => Some((own, Some(plain(peer).ok()?))),
        _ => (net::sockopt::socket_acceptconn(socket) == Ok(true)).then_some((own, None)),
    }
}

/// Gives the sockets whose peers are in other processes. Waiting for any other could last for ever,
/// as its reader may be this very thread; and it need not, as the reader ends with this process.
fn orphan_those_within_this_process(
    sockets: impl ExactSizeIterator<Item = (Descriptor, Watch)>,
) -> Vec<(Descriptor, Watch)> {
    let mut ours = HashSet::new();
    if sockets.len() > 0 {
        Descriptor::for_each(|socket| ours.extend(ends(socket)));
    }
    let (within, outside): (Vec<_>, _) = sockets.partition(|(socket, _)| {
        let Some((own, Some(peer))) = ends(socket.as_fd()) else {
            return false;
        };
        // A connection that is not yet accepted is known by its listener. One on a wildcard address
        // is ours only if the connection stays on this machine.
        let wildcards = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
        let stays = peer.ip().is_loopback() || peer.ip() == own.ip();
        let listens = |ip: IpAddr| ours.contains(&((ip, peer.port()).into(), None));
        ours.contains(&(peer, Some(own)))
            || listens(peer.ip())
            || (stays && wildcards.into_iter().any(listens))
    });
    within.into_iter().for_each(|(socket, _)| socket.orphan());
    outside
}
