//! One rule, and what came of checking it.

use crate::rig::Rig;
use polyrail_loader::driver::Error;

/// The check of one rule.
#[derive(Debug)]
pub struct Case {
    /// Its group and its own name, such as `send.order`.
    pub name: &'static str,
    /// The rule that it checks.
    pub rule: &'static str,
    pub(crate) run: fn(&mut Rig) -> Step,
}

/// What came of a case.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The transport kept the rule.
    Passed,
    /// The transport does not claim what the rule is about, for this reason.
    NotApplicable(String),
    /// The transport broke the rule in this way.
    Failed(String),
}

/// Why a case ended early.
#[derive(Debug)]
pub(crate) enum Stop {
    NotApplicable(String),
    Failed(String),
}

pub(crate) type Step<T = ()> = Result<T, Stop>;

impl From<Step> for Outcome {
    fn from(step: Step) -> Self {
        match step {
            Ok(()) => Self::Passed,
            Err(Stop::NotApplicable(reason)) => Self::NotApplicable(reason),
            Err(Stop::Failed(reason)) => Self::Failed(reason),
        }
    }
}

/// Fails the case unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($reason:tt)+) => {
        if !$condition {
            return Err($crate::case::Stop::Failed(format!($($reason)+)));
        }
    };
}
pub(crate) use ensure;

/// Ends the case as not applicable unless the transport `has` what it is about.
pub(crate) fn needs(has: bool, ability: &str) -> Step {
    has.then_some(())
        .ok_or_else(|| Stop::NotApplicable(format!("it has no {ability}")))
}

/// Checks that an expected failure explains itself.
pub(crate) fn explained(call: &str, error: &Error) -> Step {
    // The driver writes these words when the plugin leaves the text empty.
    let silent = error.message().is_empty() || error.message().ends_with("and no reason");
    ensure!(!silent, "{call} failed without writing its reason");
    ensure!(
        error.status() != polyrail_loader::abi::Status::PANICKED,
        "{call} failed: {error}"
    );
    Ok(())
}

/// Names the call behind a result that has to be a success.
pub(crate) trait Must<T> {
    fn must(self, call: &str) -> Step<T>;
}

impl<T, E: std::fmt::Display> Must<T> for Result<T, E> {
    fn must(self, call: &str) -> Step<T> {
        self.map_err(|error| Stop::Failed(format!("{call} failed: {error}")))
    }
}
