//! The TCP socket beside each connection.
//!
//! A peer's kernel closes it when the process dies, and answers its keepalive probes while the
//! process computes or is stopped. It carries only a few short notes, so it never fills.

use crate::options::Patience;
use crate::wire::Note;
use polyrail_plugin_api::{Context, Error, Result};
use polyrail_plugin_kit::Descriptor;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

fn open(ip: IpAddr) -> Result<Descriptor> {
    let family = if ip.is_ipv4() {
        AddressFamily::INET
    } else {
        AddressFamily::INET6
    };
    Descriptor::new(|| net::socket_with(family, SocketType::STREAM, FLAGS, None))
        .context("cannot open a socket")
}

pub struct Listener(Descriptor);

impl Listener {
    pub fn open(ip: IpAddr) -> Result<(Self, SocketAddr)> {
        let socket = open(ip)?;
        let bound = net::bind(&socket, &SocketAddr::new(ip, 0))
            .and_then(|()| net::listen(&socket, i32::MAX))
            .and_then(|()| net::getsockname(&socket)?.try_into());
        let bound = bound.context(format!("cannot listen on {ip}"))?;
        Ok((Self(socket), bound))
    }

    /// Refuses all diallers from now on, and those that wait.
    pub fn stop(&self) {
        let _ = net::shutdown(&self.0, net::Shutdown::Both);
    }

    pub fn accept(&self, patience: Patience) -> Result<Option<Socket>> {
        match Descriptor::new(|| net::accept_with(&self.0, FLAGS)) {
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => Ok(None),
            socket => {
                Socket::new(socket.context("cannot accept a connection")?, patience).map(Some)
            }
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub struct Socket {
    socket: Descriptor,
    unread: Vec<u8>,
}

impl Socket {
    /// It becomes writable once it is connected.
    pub fn dial(peer: SocketAddr, patience: Patience) -> Result<Self> {
        let this = Self::new(open(peer.ip())?, patience)?;
        match net::connect(&this, &peer) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(this),
            Err(error) => Err(error).context(format!("cannot connect to {peer}")),
        }
    }

    fn new(socket: Descriptor, patience: Patience) -> Result<Self> {
        let second = Duration::from_secs(1);
        let idle = second * (patience.silence.as_secs() / 2).clamp(1, 5) as u32;
        let set = sockopt::set_tcp_nodelay(&socket, true)
            .and_then(|()| sockopt::set_tcp_keepidle(&socket, idle))
            .and_then(|()| sockopt::set_tcp_keepintvl(&socket, second))
            .and_then(|()| {
                sockopt::set_tcp_user_timeout(&socket, patience.silence.as_millis() as u32)
            })
            .and_then(|()| sockopt::set_socket_keepalive(&socket, true));
        set.context("cannot set up a socket")?;
        Ok(Self {
            socket,
            unread: Vec::new(),
        })
    }

    pub fn send(&self, note: &Note) -> Result<()> {
        let bytes = note.encode();
        match net::send(self, &bytes, SendFlags::NOSIGNAL) {
            Ok(length) if length == bytes.len() => Ok(()),
            Ok(_) | Err(Errno::AGAIN) => Err(Error::failed("the peer does not read its socket")),
            Err(error) => Err(explain(error)),
        }
    }

    /// The next note that has arrived. The end of the stream is an error.
    pub fn receive(&mut self) -> Result<Option<Note>> {
        loop {
            let note = Note::take(&mut self.unread);
            if let Some(note) =
                note.map_err(|_| Error::invalid("the peer sent garbage on its socket"))?
            {
                return Ok(Some(note));
            }
            let mut bytes = [0; Note::LONGEST];
            match net::recv(&self.socket, &mut bytes, RecvFlags::empty()) {
                Ok((0, _)) => return Err(explain(Errno::PIPE)),
                Ok((length, _)) => self.unread.extend(&bytes[..length]),
                Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
                Err(error) => return Err(explain(error)),
            }
        }
    }

    /// Fails if the peer's machine has answered nothing for too long. The kernel would start its own
    /// count anew at each note that is sent.
    pub fn check_silence(&self, patience: Patience) -> Result<()> {
        // SAFETY: zeros are valid numbers, and the kernel writes at most `length` bytes.
        let info = unsafe {
            let mut info: libc::tcp_info = std::mem::zeroed();
            let (socket, mut length) =
                (self.socket.number(), size_of_val(&info) as libc::socklen_t);
            libc::getsockopt(
                socket,
                libc::SOL_TCP,
                libc::TCP_INFO,
                (&raw mut info).cast(),
                &mut length,
            );
            info
        };
        match u128::from(info.tcpi_last_ack_recv) > patience.silence.as_millis() {
            true => Err(explain(Errno::TIMEDOUT)),
            false => Ok(()),
        }
    }
}

fn explain(error: Errno) -> Error {
    Error::unreachable(match error {
        Errno::PIPE | Errno::CONNRESET => "the peer ended, or refused the connection".to_owned(),
        Errno::CONNREFUSED => "nothing listens on the peer's socket: it has ended, or a firewall is in the way".to_owned(),
        Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::NETUNREACH => {
            "the peer's machine did not answer within ofi.timeout: it is down, or ofi.socket_device does not lead to it".to_owned()
        }
        other => format!("the socket to the peer failed: {other}"),
    })
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // A child that is about to run another program may still have a copy.
        let _ = net::shutdown(&self.socket, net::Shutdown::Both);
    }
}
