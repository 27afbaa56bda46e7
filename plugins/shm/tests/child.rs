//! Running part of a test in another process, by starting the same test again there.

use rustix::process::{Pid, Resource, Rlimit, setrlimit};
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::time::Duration;

const IN_CHILD: &str = "SHM_TEST_CHILD";

/// Carries byte strings between a test and its child.
pub struct Channel(UnixStream);

impl Channel {
    fn new(stream: UnixStream) -> Self {
        stream
            .set_read_timeout(Some(Duration::from_secs(120)))
            .unwrap();
        Self(stream)
    }

    pub fn tell(&mut self, bytes: &[u8]) {
        self.0
            .write_all(&[&bytes.len().to_le_bytes(), bytes].concat())
            .unwrap();
    }

    pub fn hear(&mut self) -> Vec<u8> {
        let mut length = [0; size_of::<usize>()];
        self.0.read_exact(&mut length).unwrap();
        let mut bytes = vec![0; usize::from_le_bytes(length)];
        self.0.read_exact(&mut bytes).unwrap();
        bytes
    }

    /// Whether the other side has said something, or gone.
    pub fn has_news(&self) -> bool {
        use rustix::net::{RecvFlags, recv};
        recv(&self.0, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT).is_ok()
    }

    /// Waits for the other side to go.
    pub fn await_end(&mut self) {
        let _ = self.0.read(&mut [0]);
    }
}

pub struct Child {
    process: std::process::Child,
    pub channel: Channel,
}

impl Child {
    /// Runs `body` in a new process. This must be the first thing that a test does.
    pub fn spawn(body: impl FnOnce(&mut Channel)) -> Self {
        Self::spawn_under(&[], body)
    }

    /// The same, through a command such as `unshare`.
    pub fn spawn_under(wrapper: &[&str], body: impl FnOnce(&mut Channel)) -> Self {
        if std::env::var_os(IN_CHILD).is_some() {
            let stream = std::io::stdin().as_fd().try_clone_to_owned().unwrap();
            body(&mut Channel::new(stream.into()));
            std::process::exit(0);
        }
        let (ours, theirs) = UnixStream::pair().unwrap();
        let process = Command::new("env")
            .args(wrapper)
            .arg(std::env::current_exe().unwrap())
            .args(["--exact", "--include-ignored", "--nocapture"])
            .arg(std::thread::current().name().unwrap())
            .env(IN_CHILD, "1")
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        Self {
            process,
            channel: Channel::new(ours),
        }
    }

    pub fn id(&self) -> Pid {
        Pid::from_child(&self.process)
    }

    pub fn kill(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }

    /// Tells the child to go on, and checks that it ends well.
    pub fn finish(mut self) {
        self.channel.0.shutdown(std::net::Shutdown::Write).unwrap();
        assert!(self.process.wait().unwrap().success());
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Runs a test that looks at, or changes, its whole process.
pub fn alone(body: impl FnOnce()) {
    let mut child = Child::spawn(|parent| {
        body();
        parent.tell(b"passed");
    });
    assert_eq!(child.channel.hear(), b"passed");
}

/// Gives up root for `user`.
pub fn become_ordinary(user: u32) {
    // SAFETY: the calls take no pointers.
    assert!(unsafe { libc::setgid(user) == 0 && libc::setuid(user) == 0 });
}

pub fn limit_descriptors(limit: u64) {
    let (current, maximum) = (Some(limit), Some(limit));
    setrlimit(Resource::Nofile, Rlimit { current, maximum }).unwrap();
}

/// Runs `body` in a forked child, and gives its process id.
pub fn fork(body: impl FnOnce()) -> libc::pid_t {
    // SAFETY: callers are processes that run one test, whose only other thread holds no lock.
    unsafe {
        let pid = libc::fork();
        if pid == 0 {
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
            libc::_exit(outcome.is_err().into());
        }
        pid
    }
}
