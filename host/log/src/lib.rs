//! Polyrail's log.
//!
//! This crate is a part of `polyrail`, and its API may change in any release.
//!
//! A line goes to the thread's `tracing` subscriber, which is the program's to install. While there
//! is none, it goes to standard error. Lines are logged in the middle of the engine's work and from
//! plugins' callbacks, so logging never unwinds and never raises a signal: a line that cannot be
//! written is dropped. That is why Polyrail's crates use these macros, and not those of `tracing`.

mod file;
mod stderr;

use std::fmt::Arguments;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use tracing::subscriber::NoSubscriber;
use tracing::{Dispatch, Level};

pub use file::use_file;
#[doc(hidden)]
pub use tracing;

const LEVELS: [Level; 5] = [
    Level::ERROR,
    Level::WARN,
    Level::INFO,
    Level::DEBUG,
    Level::TRACE,
];

/// How many of the levels go to standard error, or 0 until someone has said.
static SHOWN: AtomicUsize = AtomicUsize::new(0);

/// Lets the lines up to a level, named as in the setting `log`, reach standard error. A process has
/// one log, so the most verbose request holds.
pub fn show(level: &str) {
    let place = LEVELS.iter().position(|&it| level.parse().ok() == Some(it));
    SHOWN.fetch_max(place.map_or(0, |place| place + 1), Relaxed);
}

fn is_shown(level: Level) -> bool {
    let place = SHOWN.load(Relaxed).checked_sub(1);
    level <= place.map_or(Level::WARN, |place| LEVELS[place])
}

/// Whether a line of this level could be wanted.
#[doc(hidden)]
pub fn is_enabled(level: Level) -> bool {
    is_shown(level) || level <= tracing::level_filters::LevelFilter::current()
}

fn has_subscriber() -> bool {
    // By address, since a program may install a `NoSubscriber` of its own to have silence.
    let address = |it: &Dispatch| it.downcast_ref::<NoSubscriber>().map(std::ptr::from_ref);
    tracing::dispatcher::get_default(|current| address(current) != address(&Dispatch::none()))
}

/// `event` is made by the macro, so that the subscriber sees the caller's module and line.
#[doc(hidden)]
#[cold]
pub fn write(level: Level, target: &str, line: Arguments<'_>, event: fn(Arguments<'_>)) {
    let logged = catch_unwind(AssertUnwindSafe(|| {
        if has_subscriber() {
            event(line);
        } else if is_shown(level) {
            stderr::write(format_args!("{level:>5} {target}: {line}\n"));
        }
    }));
    // Dropping a panic's payload runs the program's code, which could panic again.
    std::mem::forget(logged);
}

#[doc(hidden)]
#[macro_export]
macro_rules! log {
    ($level:ident, $($line:tt)+) => {
        if $crate::is_enabled($crate::tracing::Level::$level) {
            $crate::write(
                $crate::tracing::Level::$level,
                module_path!(),
                format_args!($($line)+),
                |line| $crate::tracing::event!($crate::tracing::Level::$level, "{line}"),
            )
        }
    };
}

/// Logs a failure that no caller is told of in full. It takes what `format!` does.
#[macro_export]
macro_rules! error {
    ($($line:tt)+) => { $crate::log!(ERROR, $($line)+) };
}

/// Logs something that the user should put right.
#[macro_export]
macro_rules! warn {
    ($($line:tt)+) => { $crate::log!(WARN, $($line)+) };
}

/// Logs a choice or an event that a correct job can meet.
#[macro_export]
macro_rules! info {
    ($($line:tt)+) => { $crate::log!(INFO, $($line)+) };
}

/// Logs a detail for those who look for a fault.
#[macro_export]
macro_rules! debug {
    ($($line:tt)+) => { $crate::log!(DEBUG, $($line)+) };
}
