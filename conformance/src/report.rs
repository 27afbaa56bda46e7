//! The outcomes of a run.

use crate::{Case, Outcome, Target};
use std::fmt;

/// What came of one case on one target.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// The transport and devices.
    pub target: Target,
    /// The case.
    pub case: &'static Case,
    /// What came of it.
    pub outcome: Outcome,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { target, case, .. } = self;
        match &self.outcome {
            Outcome::Passed => write!(f, "ok    {target}  {}", case.name),
            Outcome::NotApplicable(why) => write!(f, "n/a   {target}  {}: {why}", case.name),
            Outcome::Failed(how) => write!(
                f,
                "FAIL  {target}  {}: {how}\n      rule: {}",
                case.name, case.rule
            ),
        }
    }
}

/// Every finding of a run. It displays as one line of totals.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// In the order that they ran.
    pub findings: Vec<Finding>,
}

impl Finding {
    #[doc(hidden)]
    pub fn new(target: Target, case: &'static Case, outcome: Outcome) -> Self {
        Self {
            target,
            case,
            outcome,
        }
    }
}

impl Report {
    /// Whether at least one case passed and none failed.
    pub fn passed(&self) -> bool {
        let [passed, failed, _] = self.totals();
        passed > 0 && failed == 0
    }

    /// The outcome of the first run of the case called `name`.
    pub fn outcome(&self, name: &str) -> Option<&Outcome> {
        let found = self.findings.iter().find(|found| found.case.name == name);
        found.map(|found| &found.outcome)
    }

    fn totals(&self) -> [usize; 3] {
        let mut totals = [0; 3];
        for finding in &self.findings {
            totals[match finding.outcome {
                Outcome::Passed => 0,
                Outcome::Failed(_) => 1,
                Outcome::NotApplicable(_) => 2,
            }] += 1;
        }
        totals
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [passed, failed, rest] = self.totals();
        write!(f, "{passed} passed, {failed} failed, {rest} not applicable")
    }
}
