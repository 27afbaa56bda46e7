//! Where warnings go, and what happens when they cannot.

use crate::{alone, config, context};
use polyrail::{Context, Worker};
use polyrail_plugin_api::{
    ConnectionId, Device, Events, Interface, LogLevel, Message, Module, Offer, Reach, Result, Sent,
    Settings, Transport, entry,
};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::Resource;
use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::os::fd::{AsFd, AsRawFd};

const WARNING: &str = "dropped an active message with id 8";

/// Makes the engine warn from inside a plugin's callback, and checks that it carries on.
fn provoke(context: &Context) {
    let worker = Worker::new(context).unwrap();
    let endpoint = worker.connect(worker.address()).unwrap();
    let sent = endpoint.send_active(8, b"", "unheard", Default::default());
    sent.wait().unwrap();
    endpoint.send(1, "next").wait().unwrap();
    let received = worker.receive(1, u64::MAX, vec![0; 4]).wait().unwrap();
    assert_eq!(received.buffer, b"next");
}

/// Starts a plugin that warns from a thread of its own.
fn start_a_plugin_that_warns() {
    struct Warner;

    impl Transport for Warner {
        type Interface = Never;

        fn start(_: &Settings) -> Result<Self> {
            let warn = || polyrail_plugin_api::log(LogLevel::WARN, "from a plugin's thread");
            std::thread::spawn(warn).join().unwrap();
            Ok(Self)
        }

        fn devices(&self) -> Vec<Device> {
            Vec::new()
        }

        fn open(&self, _: usize) -> Result<Never> {
            unreachable!("it has no device")
        }
    }

    enum Never {}

    impl Interface for Never {
        fn address(&self) -> Vec<u8> {
            match *self {}
        }
        fn reach(&self, _: &[u8]) -> Result<Reach> {
            match *self {}
        }
        fn connect(&mut self, _: ConnectionId, _: &[u8]) -> Result<()> {
            match *self {}
        }
        fn disconnect(&mut self, _: ConnectionId, _: &mut Events<'_>) {}
        fn send(&mut self, _: ConnectionId, _: Message<'_>) -> Result<Sent> {
            match *self {}
        }
        fn progress(&mut self, _: &mut Events<'_>, _: bool) -> Result<bool> {
            match *self {}
        }
        fn close(self, _: &mut Events<'_>) {}
    }

    fn module() -> Module {
        Module::new("warner", "1").transport(Offer::<Warner>::new("warner"))
    }

    let config = config(&[("transports", "shm,warner")]);
    Context::with_modules(config, &[("warner", entry!(module))]).unwrap();
}

fn replace_stderr(file: impl AsFd) {
    // SAFETY: it takes no pointers, and descriptor 2 stays open.
    assert_eq!(unsafe { libc::dup2(file.as_fd().as_raw_fd(), 2) }, 2);
}

#[test]
fn with_no_subscriber_warnings_reach_stderr_from_every_thread() {
    let text = alone(|| {
        let context = context(&[]);
        // A subscriber on one thread takes nothing from the others.
        let _own = tracing::subscriber::set_default(tracing_subscriber::fmt().finish());
        std::thread::spawn(move || provoke(&context))
            .join()
            .unwrap();
        start_a_plugin_that_warns();
    });
    assert!(text.contains(WARNING), "{text}");
    assert!(text.contains("from a plugin's thread\n"), "{text}");
    assert!(!text.contains("INFO"), "{text}");
}

#[test]
fn the_setting_decides_how_much_reaches_stderr() {
    let text = alone(|| {
        provoke(&context(&[("log", "error")]));
        drop(context(&[("log", "debug")]));
    });
    assert!(!text.contains(WARNING) && text.contains("DEBUG"), "{text}");
}

#[test]
fn a_subscriber_installed_later_gets_the_lines_in_place_of_stderr() {
    let text = alone(|| {
        let context = context(&[]);
        provoke(&context);
        tracing_subscriber::fmt().with_line_number(true).init();
        provoke(&context);
    });
    let lines = Vec::from_iter(text.lines().filter(|line| line.contains(WARNING)));
    let is_ours = |line: &&str| line.starts_with(" WARN polyrail::");
    assert_eq!(Vec::from_iter(lines.iter().map(is_ours)), [true, false]);
}

#[test]
fn a_program_can_ask_for_silence() {
    let text = alone(|| {
        tracing::subscriber::set_global_default(tracing::subscriber::NoSubscriber::new()).unwrap();
        provoke(&context(&[]));
    });
    assert!(!text.contains(WARNING), "{text}");
}

#[test]
fn a_subscriber_that_panics_harms_nothing() {
    let text = alone(|| {
        let writer = || -> std::io::Sink { panic!("the subscriber is broken") };
        let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE);
        subscriber.with_writer(writer).init();
        provoke(&context(&[]));
        start_a_plugin_that_warns();
    });
    assert!(text.contains("the subscriber is broken"), "{text}");
}

#[test]
fn a_full_disk_drops_the_line() {
    alone(|| {
        replace_stderr(File::options().write(true).open("/dev/full").unwrap());
        provoke(&context(&[]));
    });
}

#[test]
fn a_broken_pipe_raises_no_signal() {
    alone(|| {
        // SAFETY: it installs no handler. This is how a C program starts.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        replace_stderr(std::io::pipe().unwrap().1);
        provoke(&context(&[]));
        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
        for set in ["SigPnd", "SigBlk"] {
            assert!(status.contains(&format!("{set}:\t0000000000000000")));
        }
    });
}

#[test]
fn a_file_at_its_size_limit_raises_no_signal() {
    alone(|| {
        let limit = 64 << 20;
        let mut file = File::from(memfd_create("log", MemfdFlags::CLOEXEC).unwrap());
        file.seek(SeekFrom::Start(limit)).unwrap();
        replace_stderr(file);
        crate::limit(Resource::Fsize, limit);
        provoke(&context(&[]));
    });
}

#[test]
fn a_full_pipe_that_may_not_block_drops_the_line() {
    alone(|| {
        let (_reader, mut writer) = std::io::pipe().unwrap();
        rustix::io::ioctl_fionbio(&writer, true).unwrap();
        while writer.write(&[0]).is_ok() {}
        replace_stderr(writer);
        provoke(&context(&[]));
    });
}

#[test]
fn what_takes_the_number_of_a_closed_stderr_gets_no_line() {
    alone(|| {
        // SAFETY: nothing owns the descriptor, and `std` puts up with its absence.
        unsafe { libc::close(2) };
        let data = memfd_create("data", MemfdFlags::CLOEXEC).unwrap();
        assert_eq!(data.as_raw_fd(), 2);
        provoke(&context(&[]));
        assert_eq!(rustix::fs::fstat(&data).unwrap().st_size, 0);
    });
}
