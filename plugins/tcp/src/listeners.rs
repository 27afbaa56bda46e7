//! An interface's listening sockets.

use crate::poller::{Poller, Source};
use crate::socket;
use polyrail_plugin_api::{Error, ListenerId, LogLevel, Result, log};
use polyrail_plugin_kit::Descriptor;
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, Shutdown};
use std::{io, net::SocketAddr, os::fd::RawFd};

#[derive(Default)]
pub struct Listeners {
    sockets: Vec<(ListenerId, Descriptor)>,
    /// Accepting failed for lack of a resource. Arrivals wait in the kernel until it is tried again.
    paused: bool,
    warned: bool,
}

impl Listeners {
    pub fn add(&mut self, id: ListenerId, socket: Descriptor, poller: &Poller) -> Result<()> {
        poller.add(&socket, Source::Listener(socket.number()), EventFlags::IN)?;
        self.sockets.push((id, socket));
        Ok(())
    }

    pub fn remove(&mut self, unwanted: impl Fn(ListenerId) -> bool, poller: &Poller) {
        for (_, socket) in self.sockets.extract_if(.., |(id, _)| unwanted(*id)) {
            poller.remove(&socket);
            // Frees the port even while a child between fork and exec has a copy.
            let _ = net::shutdown(&socket, Shutdown::Both);
        }
    }

    /// The next arrival at the listener with this descriptor number.
    pub fn accept(
        &mut self,
        number: RawFd,
        poller: &mut Poller,
    ) -> Option<(ListenerId, Descriptor, SocketAddr)> {
        let (id, listener) = self.sockets.iter().find(|it| it.1.number() == number)?;
        let mut peer = None;
        let accepted = Descriptor::new(|| {
            let (socket, from) = net::acceptfrom_with(listener, socket::FLAGS)?;
            peer = from.and_then(|from| socket::plain(from).ok());
            Ok(socket)
        });
        match accepted {
            Ok(socket) => return Some((*id, socket, peer?)),
            Err(Errno::AGAIN | Errno::CONNABORTED | Errno::INTR) => {}
            Err(error) => self.pause(&io::Error::from(error).into(), poller),
        }
        None
    }

    pub fn pause(&mut self, error: &Error, poller: &mut Poller) {
        if !std::mem::replace(&mut self.warned, true) {
            let line = format!("new TCP connections must wait, as accepting failed: {error}");
            log(LogLevel::WARN, line);
        }
        self.paused = true;
        self.watch(EventFlags::empty(), poller);
        poller.want_tick();
    }

    pub fn resume(&mut self, poller: &Poller) {
        if std::mem::take(&mut self.paused) {
            self.watch(EventFlags::IN, poller);
        }
    }

    fn watch(&self, flags: EventFlags, poller: &Poller) {
        for (_, socket) in &self.sockets {
            // Changing an entry allocates nothing, so it cannot fail.
            let _ = poller.modify(socket, Source::Listener(socket.number()), flags);
        }
    }
}
