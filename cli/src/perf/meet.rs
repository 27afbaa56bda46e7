//! How the two sides find each other.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};

use anyhow::{Context as _, Result, ensure};
use polyrail::Context;
use rustix::thread::CpuSet;

use super::session::Role;
use crate::output;

#[derive(clap::Args)]
pub struct Meeting {
    /// The server's name or address. Without one, this is the server
    #[arg(group = "peer")]
    host: Option<String>,
    /// Start the server too, as a second process on this machine
    #[arg(long, group = "peer")]
    local: bool,
    /// Talk to the same worker, in one process
    #[arg(short, long, group = "peer")]
    loopback: bool,
    /// Be the server that --local starts, on the socket that is standard input
    #[arg(long, group = "peer", hide = true)]
    spawned: bool,
    /// The port on which tests are set up; 0 lets the server choose
    #[arg(short, long, default_value_t = 13337)]
    port: u16,
    /// The address that the server waits on [default: all]
    #[arg(long, conflicts_with = "peer", value_name = "ADDRESS")]
    bind: Option<IpAddr>,
    /// Set tests up over IPv6
    #[arg(short = '6')]
    ipv6: bool,
    /// Pin threads to these CPUs in turn. With --local, the server takes the second half
    #[arg(short, long, value_delimiter = ',', value_parser = cpu, value_name = "LIST")]
    cpus: Vec<usize>,
}

fn cpu(text: &str) -> Result<usize> {
    let cpu = text
        .trim()
        .parse()
        .context("expected CPU numbers, such as 0,1")?;
    ensure!(cpu < CpuSet::MAX_CPU, "there is no CPU {cpu}");
    Ok(cpu)
}

/// The conversation with the other side, and this side's CPUs.
pub struct Peer {
    pub reader: OwnedFd,
    pub writer: OwnedFd,
    pub cpus: Vec<usize>,
    server: Option<Child>,
}

impl Drop for Peer {
    fn drop(&mut self) {
        if let Some(server) = &mut self.server {
            // It ends at the end of the conversation, if it has not already.
            let _ = rustix::net::shutdown(&self.writer, rustix::net::Shutdown::Write);
            let _ = server.wait();
        }
    }
}

impl Meeting {
    pub fn role(&self) -> Role {
        match self {
            Self { loopback: true, .. } => Role::Both,
            Self {
                host: None,
                local: false,
                ..
            } => Role::Server,
            _ => Role::Client,
        }
    }

    pub fn is_spawned(&self) -> bool {
        self.spawned
    }

    pub fn meet(&self, context: &Context, quiet: bool) -> Result<Peer> {
        let (mut cpus, mut server) = (self.cpus.clone(), None);
        let writer: OwnedFd = if self.loopback {
            let (reader, writer) = UnixStream::pair()?;
            return Ok(Peer {
                reader: reader.into(),
                writer: writer.into(),
                cpus,
                server,
            });
        } else if self.local {
            let (ours, theirs) = UnixStream::pair()?;
            let mut command = copy_of_self(context)?;
            command
                .args(["perf", "--spawned"])
                .stdin(OwnedFd::from(theirs));
            let half = cpus.len() / 2;
            if !cpus.is_empty() {
                let theirs = Vec::from_iter(cpus[half..].iter().map(usize::to_string));
                command.args(["-c", &theirs.join(",")]);
            }
            cpus.truncate(half.max(1));
            server = Some(command.spawn().context("cannot start the server")?);
            ours.into()
        } else if self.spawned {
            io::stdin().as_fd().try_clone_to_owned()?
        } else {
            if context.config().encryption_required().is_some() {
                output::note(format_args!(
                    "polyrail: warning: the two sides swap their workers' addresses in the clear, and only the test's data is encrypted"
                ));
            }
            let socket = match &self.host {
                Some(host) => self.connect(host)?,
                None => self.accept(quiet)?,
            };
            socket.set_nodelay(true)?;
            socket.into()
        };
        Ok(Peer {
            reader: writer.try_clone()?,
            writer,
            cpus,
            server,
        })
    }

    fn connect(&self, host: &str) -> Result<TcpStream> {
        let (host, port) = (host.trim().trim_matches(['[', ']']), self.port);
        let found = (host, port).to_socket_addrs();
        let found =
            found.with_context(|| format!("cannot find the host {host:?} (a port goes in -p)"))?;
        let addresses = Vec::from_iter(found.filter(|address| address.is_ipv6() || !self.ipv6));
        ensure!(!addresses.is_empty(), "{host} has no IPv6 address");
        TcpStream::connect(&addresses[..])
            .with_context(|| format!("no `polyrail perf` server answers at {host}, port {port}"))
    }

    fn accept(&self, quiet: bool) -> Result<TcpStream> {
        let all = match self.ipv6 {
            true => Ipv6Addr::UNSPECIFIED.into(),
            false => Ipv4Addr::UNSPECIFIED.into(),
        };
        let (address, port) = (self.bind.unwrap_or(all), self.port);
        let listener = TcpListener::bind((address, port))
            .with_context(|| format!("cannot listen on {address}, port {port}"))?;
        if !quiet {
            let address = listener.local_addr()?;
            output::note(format_args!("Waiting for a client on {address}"));
        }
        Ok(listener.accept()?.0)
    }
}

/// This program, without the warnings that this process has given for the same settings.
pub fn copy_of_self(context: &Context) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    if context.config().text("log") == "warn" {
        command.env("POLYRAIL_LOG", "error");
    }
    Ok(command)
}
