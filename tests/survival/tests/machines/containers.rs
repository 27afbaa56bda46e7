//! Peers on one machine that are kept apart.

use crate::actor::{Actor, MIB, PROGRAM};
use polyrail_testkit::{Host, Limited};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use tempfile::TempDir;

const SHM: &str = "shm/memory";

/// A copy of the actor that any user may run.
struct Public(TempDir);

impl Public {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        std::fs::set_permissions(&folder, PermissionsExt::from_mode(0o755)).unwrap();
        Command::new("install")
            .arg(PROGRAM)
            .arg(folder.path())
            .succeeds_within(120);
        Self(folder)
    }

    fn command(&self, host: &Host, user: u32) -> Command {
        let mut command = host.command("prlimit");
        let words = format!("--nofile=1024 setpriv --reuid={user} --regid={user} --clear-groups");
        command
            .args(words.split(' '))
            .arg(self.0.path().join("actor"));
        command
    }
}

/// Checks messages and both kinds of memory, and gives the first lane.
#[track_caller]
fn exercise(near: &Actor, far: &Actor) -> String {
    let lanes = near.meets("peer", far);
    far.meets("peer", near);
    for kind in ["allocate", "register"] {
        let key = far.ask(&format!("{kind} {MIB}"));
        near.does(&format!("put-and-get peer {key}"));
    }
    lanes.split(' ').next().unwrap().to_owned()
}

#[test]
#[ignore = "needs root: cargo xtask test survival"]
fn different_users_use_shm() {
    let (host, public) = (Host::container(), Public::new());
    let [near, far] = [1001, 1002].map(|user| Actor::start(&mut public.command(&host, user)));
    assert_eq!(exercise(&near, &far), SHM);
}

#[test]
#[ignore = "needs root: cargo xtask test survival"]
fn denied_cma_changes_nothing_even_when_reads_are_asked_for() {
    let (host, public) = (Host::container(), Public::new());
    let [near, far] = [(); 2].map(|()| {
        let mut command = public.command(&host, 1001);
        let actor = Actor::start(command.env("POLYRAIL_RENDEZVOUS_SCHEME", "get"));
        actor.does("forbid-cma");
        actor
    });
    assert_eq!(exercise(&near, &far), SHM);
}

#[test]
#[ignore = "needs root: cargo xtask test survival"]
fn separate_pid_ipc_and_mount_namespaces_use_shm() {
    let host = Host::container();
    for apart in [
        "--pid --mount-proc",
        "--ipc",
        "--mount",
        "--pid --mount-proc --ipc --uts",
    ] {
        let [near, far] = [(); 2].map(|()| {
            let mut command = host.command("unshare");
            Actor::start(
                command
                    .args(apart.split(' '))
                    .args(["--kill-child", PROGRAM]),
            )
        });
        assert_eq!(exercise(&near, &far), SHM, "{apart}");
    }
}

#[test]
#[ignore = "needs root: cargo xtask test survival"]
fn separate_networks_use_shm_by_a_directory_or_else_tcp_with_one_warning() {
    let hosts = [Host::container(), Host::container()];
    hosts[0].join(&hosts[1], 0);
    let folder = tempfile::tempdir().unwrap();
    let [near, far] = hosts.each_ref().map(|host| {
        Actor::start(
            host.command(PROGRAM)
                .env("POLYRAIL_SHM_DIRECTORY", folder.path()),
        )
    });
    assert_eq!(exercise(&near, &far), SHM);
    assert_eq!(near.log(), "");

    let [near, far] = hosts.each_ref().map(Actor::on);
    assert_eq!(exercise(&near, &far), "tcp/eth0");
    near.meets("another", &Actor::on(&hosts[1]));
    let log = near.log();
    assert!(
        log.lines().count() == 1 && log.contains("shm.directory"),
        "{log}"
    );
}

#[test]
#[ignore = "needs root: cargo xtask test survival"]
fn dev_shm_may_be_full_or_absent() {
    for change in [
        "mount -t tmpfs -o size=4k none /dev/shm; head -c 4096 /dev/zero >/dev/shm/all",
        "mount -t tmpfs none /dev; mknod /dev/null c 1 3",
    ] {
        let host = Host::container();
        host.sh(change);
        assert_eq!(
            exercise(&Actor::on(&host), &Actor::on(&host)),
            SHM,
            "{change}"
        );
    }
}

#[test]
#[ignore = "needs root: cargo xtask test survival"]
fn nothing_is_left_after_a_kill() {
    let host = Host::container();
    let folder = tempfile::tempdir().unwrap();
    host.sh("mount -t tmpfs none /dev/shm");
    let [near, far] = [(); 2].map(|()| {
        let places = ["TMPDIR", "XDG_RUNTIME_DIR", "HOME"].map(|name| (name, folder.path()));
        Actor::start(host.command(PROGRAM).envs(places).current_dir(&folder))
    });
    exercise(&near, &far);
    drop((near, far));
    let files = format!("find /dev/shm {} -mindepth 1", folder.path().display());
    assert_eq!(host.sh(&files), "");
    assert_eq!(host.sh("ss --no-header --listening --tcp --unix"), "");
}

#[test]
#[ignore = "needs root: cargo xtask test survival"]
fn sixty_four_ordinary_processes_talk_all_to_all_on_shm() {
    let (host, public) = (Host::container(), Public::new());
    let actors = Vec::from_iter((0..64).map(|_| Actor::start(&mut public.command(&host, 1003))));
    let others = |rank| (0..actors.len()).filter(move |&other| other != rank);
    for (rank, actor) in actors.iter().enumerate() {
        for other in others(rank) {
            actor.tell(&format!("connect {other} {}", actors[other].address));
            actor.tell(&format!("send {other} {rank} 4 100"));
        }
    }
    for (rank, actor) in actors.iter().enumerate() {
        others(rank).for_each(|other| actor.tell(&format!("receive {other} 4 100")));
    }
    for (rank, actor) in actors.iter().enumerate() {
        (0..others(rank).count() * 3).for_each(|_| actor.succeeds());
        for other in others(rank) {
            assert_eq!(actor.ask(&format!("lanes {other}")), SHM);
        }
    }
}

#[test]
#[ignore = "needs root: cargo xtask test survival"]
fn forged_addresses_and_keys_do_no_harm() {
    let host = Host::container();
    let mut alone = host.command("unshare");
    let actor = Actor::start(alone.args(["--pid", "--mount-proc", "--kill-child", PROGRAM]));
    for usable in actor.ask("forge 2000").split(' ') {
        assert!(
            (20..1980).contains(&usable.parse::<u32>().unwrap()),
            "{usable}"
        );
    }
}
