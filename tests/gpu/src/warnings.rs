//! What users are told, and that they are told once.

use crate::application::{Application, Kind};
use crate::cuda::Handle;
use crate::double::Counter;
use crate::gpu::config;
use crate::group::Group;
use crate::side::{Side, at, context, whole};
use crate::{Check, Needs};
use polyrail::{Context, MemoryType, Permissions};
use std::io::{Read, Seek, stderr};
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

#[rustfmt::skip]
pub const CHECKS: &[Check] = &[
    ("warnings.module_excluded", Needs::Nothing, |module| no_module(module, &[("transports", "shm")], "transports")),
    ("warnings.module_missing", Needs::Nothing, module_missing),
    ("warnings.module_failed", Needs::Double, module_failed),
    ("warnings.runtime_loaded_later", Needs::Nothing, loaded_later),
    ("warnings.runtime_unused", Needs::Nothing, runtime_unused),
    ("warnings.unshareable", Needs::Cuda, unshareable),
    ("warnings.unmappable", Needs::Double, unmappable),
    ("warnings.nics", Needs::Double, nics),
    ("warnings.far_region", Needs::Double, far_region),
];

pub const STAGED: &str = "goes through host memory";
const LENGTH: usize = 1 << 20;

/// What is written to standard error during `work`.
pub fn warnings_of(work: impl FnOnce()) -> String {
    let (mut file, real) = (
        tempfile::tempfile().unwrap(),
        stderr().as_fd().try_clone_to_owned(),
    );
    rustix::stdio::dup2_stderr(&file).unwrap();
    let outcome = catch_unwind(AssertUnwindSafe(work));
    rustix::stdio::dup2_stderr(real.unwrap()).unwrap();
    let mut text = String::new();
    file.rewind()
        .and_then(|()| file.read_to_string(&mut text))
        .unwrap();
    if let Err(panic) = outcome {
        eprint!("{text}");
        resume_unwind(panic);
    }
    text
}

#[track_caller]
fn is_one_line(warnings: &str, words: &[&str]) {
    let has_words = words.iter().all(|word| warnings.contains(word));
    assert!(warnings.lines().count() == 1 && has_words, "{warnings:?}");
}

/// A worker with these settings, which has moved a host buffer.
fn host_worker(module: &str, changes: &[(&str, &str)]) -> Side {
    let mut side = Side::new(Context::with_config(config(module, changes)).unwrap(), None);
    let memory = side.memory(MemoryType::Host, &[1; 8]);
    side.transfer(whole(&memory)).unwrap();
    side
}

fn no_module(module: &str, changes: &[(&str, &str)], cause: &str) {
    crate::application::library(module).unwrap();
    let warnings = warnings_of(|| (0..2).for_each(|_| drop(host_worker(module, changes))));
    is_one_line(
        &warnings,
        &["would crash", &format!("the module {module} "), cause],
    );
}

fn module_missing(module: &str) {
    let (empty, program) = (
        tempfile::tempdir().unwrap(),
        std::env::current_exe().unwrap(),
    );
    // In the bundle the module is beside this program, so a copy runs the check from elsewhere.
    if program.with_file_name("../lib/polyrail").exists() {
        let copy = empty.path().join("bin/check");
        std::fs::create_dir(empty.path().join("bin")).unwrap();
        std::fs::copy(program, &copy).unwrap();
        let status = std::process::Command::new(copy)
            .args(std::env::args().skip(1))
            .status();
        return assert!(status.unwrap().success());
    }
    let changes = [
        ("plugin_path", empty.path().to_str().unwrap()),
        ("modules", "all"),
    ];
    no_module(module, &changes, "install");
}

fn module_failed(module: &str) {
    // SAFETY: the only other thread sleeps.
    unsafe { std::env::set_var("POLYRAIL_TEST_GPU_VERSION", "4") };
    no_module(module, &[], "is unavailable: ");
}

/// A Python program imports its GPU's library after it has made its workers.
fn loaded_later(module: &str) {
    let mut side = None;
    assert_eq!(
        warnings_of(|| side = Some(host_worker(module, &[("modules", "shm")]))),
        ""
    );
    let mut side = side.unwrap();
    crate::application::library(module).unwrap();
    let warnings = warnings_of(|| {
        for _ in 0..3 {
            side.engine.arm().unwrap();
            side.poll();
        }
    });
    is_one_line(&warnings, &["would crash", "modules"]);
}

/// A runtime that only Polyrail's own module brought in is no sign that the program uses a GPU.
fn runtime_unused(module: &str) {
    let warnings = warnings_of(|| {
        context(module, "shm", &[]);
        host_worker(module, &[("modules", "shm")]);
    });
    assert_eq!(warnings, "");
}

fn unshareable(module: &str) {
    let application = Application::start(module);
    let mut side = Side::in_process(module, "shm", &[]);
    let block = application.allocate(Kind::Pooled(Handle::None), LENGTH);
    let warnings =
        warnings_of(|| (0..3).for_each(|_| _ = side.transfer(at(block, LENGTH)).unwrap()));
    match side.leads() {
        true => is_one_line(&warnings, &[STAGED, "give cuMemPoolCreate"]),
        false => assert_eq!(warnings, ""),
    }
    side.meet();
}

/// GPU 1 cannot map GPU 2's memory. It does not try again, and keeps its mapping of GPU 0's.
fn unmappable(module: &str) {
    let double = Application::start(module).double.unwrap();
    let mut side = Side::in_process(module, "shm", &[]);
    let blocks = if side.leads() { [0, 2] } else { [1, 1] }.map(|gpu| {
        let memory =
            (side.context).allocate_on(side.device(), Some(gpu), LENGTH, Permissions::NONE);
        memory.unwrap()
    });
    let mut both = || {
        blocks
            .iter()
            .for_each(|it| _ = side.transfer(whole(it)).unwrap())
    };
    let warnings = warnings_of(|| {
        both();
        // A refusal is remembered for some seconds, so a stalled machine may see it asked again.
        let [calls] = double.during([Counter::SharingCalls], || (0..20).for_each(|_| both()));
        assert!(calls < 20, "{calls}");
    });
    if side.serves() {
        is_one_line(&warnings, &[STAGED, "cannot be mapped"]);
        assert_eq!(double.count(Counter::Imports), 1);
    }
    side.meet();
}

fn nics(module: &str) {
    let application = Application::start(module);
    let block = application.allocate(Kind::Plain, 2 * LENGTH);
    for (home, change, words) in [
        (0, ("gpu.direct_limit", "auto"), None),
        (1, ("gpu.direct_limit", "0"), None),
        (
            1,
            ("gpu.direct_limit", "auto"),
            Some("beyond `gpu.direct_within`"),
        ),
        (
            0,
            ("simrdma.dmabuf_limit", "1"),
            Some("cannot be registered"),
        ),
    ] {
        let mut group = Group::new(module, 2, &[home], &[change]);
        let endpoint = group.connect(0, 1);
        let mut send = |_| {
            group.send(
                (0, 1),
                endpoint,
                at(block, LENGTH),
                at(block + LENGTH, LENGTH),
            )
        };
        let warnings = warnings_of(|| (0..3).for_each(&mut send));
        match words {
            Some(words) => is_one_line(&warnings, &[STAGED, words]),
            None => assert_eq!(warnings, ""),
        }
    }
}

/// The owner says it, since a peer that puts or gets cannot know the cause.
fn far_region(module: &str) {
    let group = Group::new(module, 1, &[1], &[]);
    let (context, device) = (&group.sides[0].context, group.sides[0].device());
    let allocate = |gpu, permissions| {
        warnings_of(|| {
            drop(
                context
                    .allocate_on(device, Some(gpu), 8, permissions)
                    .unwrap(),
            )
        })
    };
    assert_eq!(
        allocate(1, Permissions::READ) + &allocate(0, Permissions::NONE),
        ""
    );
    is_one_line(
        &allocate(0, Permissions::READ),
        &[STAGED, "`gpu.direct_within`"],
    );
}
