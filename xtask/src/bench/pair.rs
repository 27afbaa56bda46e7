//! One measurement: a pinned server and client that meet over loopback.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};

use super::rows::{Row, Transport};
use crate::process::Checked;

/// A program with `ucx_perftest`'s flags and CSV output, and the library under it.
pub struct Contender {
    program: PathBuf,
    library: Library,
}

enum Library {
    Ucx { tuned: bool },
    Native,
    Preloaded(PathBuf),
}

impl Contender {
    pub fn ucx(perftest: &Path, tuned: bool) -> Self {
        Self::new(perftest, Library::Ucx { tuned })
    }

    pub fn native(polyrail: &Path) -> Self {
        Self::new(polyrail, Library::Native)
    }

    pub fn preloaded(perftest: &Path, libucp: &Path) -> Self {
        Self::new(perftest, Library::Preloaded(libucp.to_owned()))
    }

    fn new(program: &Path, library: Library) -> Self {
        let program = program.to_owned();
        Self { program, library }
    }

    /// Messages a second over the whole run, counting both directions of a ping-pong.
    pub fn rate(&self, row: &Row, [server_cpu, client_cpu]: [usize; 2]) -> Result<f64> {
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        let mut server = self.command(row, port, server_cpu);
        let mut server = Server(server.stdout(Stdio::null()).spawn()?);
        server.wait_until_listening(port)?;
        let csv = (self.command(row, port, client_cpu))
            .args(["127.0.0.1", "-f", "-v", "-t", row.test])
            .args(["-s", &row.size.to_string()])
            .args(["-n", &row.iterations.to_string()])
            .args(["-w", &(row.iterations / 10).min(10_000).to_string()])
            .text()?;
        ensure!(server.0.wait()?.success(), "the server failed");
        // The last column of the last line is the overall message rate.
        let mut figures = csv.lines().rev().filter_map(|line| line.rsplit_once(','));
        (figures.find_map(|(_, rate)| rate.trim().parse().ok()))
            .with_context(|| format!("no result in:\n{csv}"))
    }

    fn command(&self, row: &Row, port: u16, cpu: usize) -> Command {
        // The limit also ends a side that spins for a peer that has died.
        let mut command = Command::new("timeout");
        for (name, _) in env::vars_os() {
            if ["UCX_", "POLYRAIL_"]
                .iter()
                .any(|start| name.to_string_lossy().starts_with(start))
            {
                command.env_remove(name);
            }
        }
        command.args(["--foreground", "120", "env", "UCX_NET_DEVICES=lo"]);
        command.args(matches!(row.transport, Transport::Tcp).then_some("UCX_TLS=tcp"));
        match (&self.library, row.transport) {
            (Library::Ucx { tuned: true }, Transport::Shm) => {
                command.args(["UCX_TLS=posix,self", "UCX_POSIX_SEG_SIZE=32k"]);
            }
            (Library::Ucx { tuned: true }, Transport::Tcp) => {
                command.args(["UCX_TCP_TX_SEG_SIZE=128k", "UCX_TCP_RX_SEG_SIZE=256k"]);
                command.arg("UCX_RNDV_THRESH=256k");
            }
            (Library::Preloaded(libucp), _) => {
                command.arg(format!("LD_PRELOAD={}", libucp.display()));
            }
            (Library::Ucx { tuned: false } | Library::Native, _) => {}
        }
        command.arg(&self.program);
        command.args(matches!(self.library, Library::Native).then_some("perf"));
        command.args(["-p", &port.to_string(), "-c", &cpu.to_string()]);
        command
    }
}

struct Server(Child);

impl Server {
    /// Reads the kernel's socket tables, since the server would take a probe for its client.
    fn wait_until_listening(&mut self, port: u16) -> Result<()> {
        let local = format!(":{port:04X}");
        let listens = |line: &str| {
            let fields: Vec<_> = line.split_whitespace().collect();
            fields[1].ends_with(&local) && fields[3] == "0A"
        };
        while !fs::read_to_string("/proc/net/tcp")?.lines().any(listens) {
            ensure!(self.0.try_wait()?.is_none(), "the server did not start");
            thread::sleep(Duration::from_millis(10));
        }
        Ok(())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // SIGTERM, which `timeout` passes on to the program. `Child::kill` would orphan it.
        if let Ok(None) = self.0.try_wait() {
            let kill = format!("kill {}", self.0.id());
            let _ = Command::new("sh").args(["-c", &kill]).status();
            let _ = self.0.wait();
        }
    }
}
