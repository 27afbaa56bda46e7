//! Namespaces that stand for a machine. They need root, and end with their value.

use crate::Limited;
use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::os::fd::AsFd;
use std::process::{Child, Command, Stdio};

const SET_UP: &str = "
    mount -t sysfs sysfs /sys
    ip link set lo up
    if [ $1 = apart ]; then
        id=$(mktemp)
        cat /proc/sys/kernel/random/uuid >$id
        chmod a+r $id
        mount --bind $id /proc/sys/kernel/random/boot_id
        rm $id
        hostname host$$
    fi
    echo ready
    exec cat";

/// A network of its own, with only `lo` until it is joined to another.
pub struct Host(Child);

impl Host {
    /// With its own host name and boot id, as another machine has.
    pub fn machine() -> Self {
        Self::start("apart")
    }

    /// As a container on this machine.
    pub fn container() -> Self {
        Self::start("beside")
    }

    fn start(kind: &str) -> Self {
        let mut holder = Command::new("unshare");
        holder.args(["--net", "--mount", "--uts", "sh", "-ec", SET_UP, "sh", kind]);
        let holder = holder.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut host = Self(holder.spawn().unwrap());
        let answer = BufReader::new(host.0.stdout.take().unwrap()).lines().next();
        assert!(answer.is_some(), "cannot make namespaces");
        host
    }

    /// The words that run what follows them there.
    pub fn entrance(&self) -> Vec<String> {
        let words = format!("nsenter --net --mount --uts --target {}", self.0.id());
        words.split(' ').map(String::from).collect()
    }

    /// The file that stands for its network.
    pub fn network(&self) -> String {
        format!("/proc/{}/ns/net", self.0.id())
    }

    /// Runs `work` on a thread whose new sockets belong to that network.
    pub fn within<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let network = std::fs::File::open(self.network()).unwrap();
        let enter = || rustix::thread::move_into_link_name_space(network.as_fd(), None).unwrap();
        std::thread::scope(|scope| scope.spawn(|| (enter(), work()).1).join().unwrap())
    }

    /// A command that runs there, where Open MPI accepts root.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("env");
        command.args(self.entrance()).arg(program);
        command.envs(["", "_CONFIRM"].map(|end| (format!("OMPI_ALLOW_RUN_AS_ROOT{end}"), "1")));
        command
    }

    /// Runs shell commands there, and gives their output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.command("sh")
            .args(["-ec", script])
            .succeeds_within(120)
    }

    /// Joins two hosts by `ethN`, with the addresses 10.0.N.1 here and 10.0.N.2 there.
    pub fn join(&self, other: &Self, n: u8) {
        let there = other.0.id();
        self.sh(&format!(
            "ip link add eth{n} type veth peer name eth{n} netns {there}"
        ));
        for (host, last) in [(self, 1), (other, 2)] {
            host.sh(&format!(
                "ip address add 10.0.{n}.{last}/24 dev eth{n}; ip link set eth{n} up"
            ));
        }
        for host in [self, other] {
            crate::eventually("a carrier", || {
                host.sh(&format!("cat /sys/class/net/eth{n}/operstate")) == "up\n"
            });
        }
    }

    /// Drops all that crosses `ethN` without a word to either end, as a broken switch does.
    pub fn cut(&self, n: u8) {
        self.sh(&format!(
            "nft 'table inet cut{n} {{
                chain arriving {{ type filter hook input priority 0; iifname eth{n} drop; }}
                chain leaving {{ type filter hook output priority 0; oifname eth{n} drop; }}
            }}'"
        ));
    }

    /// Undoes [`cut`](Self::cut).
    pub fn mend(&self, n: u8) {
        self.sh(&format!("nft delete table inet cut{n}"));
    }

    /// The bytes that it has sent on `ethN`.
    pub fn sent(&self, n: u8) -> u64 {
        let count = self.sh(&format!("cat /sys/class/net/eth{n}/statistics/tx_bytes"));
        count.trim().parse().unwrap()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
