//! Telling users when a job gets less than it should: a required module that opens nothing, or a
//! peer that is reached by a slower transport than expected.

use crate::select::{Local, Rejection, Selection, ranking_time};
use crate::{Context, Error, ErrorKind, Result, notice};
use polyrail_loader::Resource;
use polyrail_loader::abi::DeviceFlags;

fn carries_messages(resource: &&Resource) -> bool {
    !resource.device.flags.contains(DeviceFlags::MANAGER_ONLY)
}

/// Whether a device is made for peers on one machine, unlike a network's loopback device.
fn is_local(resource: &Resource) -> bool {
    resource.device.flags.contains(DeviceFlags::INTRA_NODE) && !resource.transport.has_manager()
}

fn time(resource: &Resource) -> u64 {
    let costs = resource.device.costs;
    ranking_time(
        costs.latency_ns.saturating_add(costs.overhead_ns),
        costs.bandwidth,
    )
}

/// The devices of each module in `modules.required` that has any.
fn required(context: &Context) -> impl Iterator<Item = Vec<&Resource>> {
    let names = context.config().names("modules.required").iter();
    let devices = |name: &String| {
        let all = context.resources().iter().filter(carries_messages);
        Vec::from_iter(all.filter(|it| it.module.eq_ignore_ascii_case(name)))
    };
    names.map(devices).filter(|devices| !devices.is_empty())
}

fn is_among(devices: &[&Resource], transport: &str) -> bool {
    devices.iter().any(|it| it.transport.name() == transport)
}

/// Fails if a new worker has opened no device of a required module, or none at all.
pub(crate) fn check_opened<'a>(
    context: &Context,
    opened: impl Iterator<Item = &'a Local>,
    unopened: &[Rejection],
) -> Result<()> {
    let opened = Vec::from_iter(opened.filter(|local| !local.has(DeviceFlags::MANAGER_ONLY)));
    let check = |devices: &[&Resource], what: String| {
        let mut causes = unopened
            .iter()
            .filter(|it| is_among(devices, &it.transport));
        match causes.next() {
            Some(cause) if !opened.iter().any(|it| is_among(devices, &it.transport)) => {
                Err(Error::new(ErrorKind::Config, format!("{what}: {cause}")))
            }
            _ => Ok(()),
        }
    };
    for devices in required(context) {
        let module = &devices[0].module;
        let what =
            format!("the module {module} is in modules.required, but none of its devices opens");
        check(&devices, what)?;
    }
    let all = Vec::from_iter(context.resources().iter().filter(carries_messages));
    check(&all, "no transport is left, as no device opens".to_owned())
}

/// The lane that a peer has got, and all that went into the choice.
pub(crate) struct Choice<'a> {
    pub context: &'a Context,
    pub locals: &'a [Local],
    /// The worker's devices that are not open.
    pub unopened: &'a [Rejection],
    pub selection: &'a Selection,
    /// Candidates that were tried in vain, with the cause.
    pub failures: &'a [(usize, String)],
    pub same_host: bool,
    /// An index into `locals`.
    pub taken: usize,
}

impl Choice<'_> {
    /// Warns if a faster transport should have reached the peer, once for each pair of transports.
    pub fn warn_if_slow(&self) {
        let resource = usize::from(self.locals[self.taken].resource);
        let Some(taken) = self.context.resources().get(resource) else {
            return;
        };
        let missed = (self.required_missed(taken))
            .or_else(|| self.best_missed(taken))
            .or_else(|| self.local_missed(taken));
        if let Some((missed, because)) = missed {
            let place = if self.same_host { "this" } else { "another" };
            let what = format!(
                "using {} to a peer on {place} machine",
                taken.transport.name()
            );
            notice::warn_once(
                &format!("{what} {missed}"),
                &format!("{what} because {because}"),
            );
        }
    }

    /// Why no device of these transports is the lane.
    fn cause(&self, is_meant: impl Fn(&str) -> bool) -> String {
        let mut candidates = self.selection.candidates.iter().enumerate();
        let candidate = candidates.find(|(_, it)| is_meant(&self.locals[it.local].transport));
        if let Some((index, candidate)) = candidate {
            let failure = self.failures.iter().find(|failure| failure.0 == index);
            let mut earlier = self.selection.candidates[..index].iter();
            return match failure {
                Some((_, cause)) => cause.clone(),
                None if candidate.local != self.taken
                    && earlier.any(|it| it.local == self.taken) =>
                {
                    "its costs rank it lower; `polyrail lanes` shows them".to_owned()
                }
                None => "it did not answer in time".to_owned(),
            };
        }
        let mut rejections = self.unopened.iter().chain(&self.selection.rejections);
        let rejection = rejections.find(|it| is_meant(&it.transport));
        rejection.map_or("it has no device".to_owned(), |it| it.reason.clone())
    }

    fn required_missed(&self, taken: &Resource) -> Option<(String, String)> {
        let devices = required(self.context).find(|devices| {
            let serves = |it: &&Resource| match self.same_host {
                true => is_local(it),
                false => !it.device.flags.contains(DeviceFlags::INTRA_NODE),
            };
            devices[0].module != taken.module
                && devices
                    .iter()
                    .any(|it| serves(it) && time(it) < time(taken))
        })?;
        let (module, cause) = (&devices[0].module, self.cause(|it| is_among(&devices, it)));
        let because = format!("{module}, which is in modules.required, cannot reach it: {cause}");
        Some((module.clone(), because))
    }

    fn best_missed(&self, taken: &Resource) -> Option<(String, String)> {
        let best = &self.locals[self.selection.candidates.first()?.local].transport;
        let because = || {
            format!(
                "{best}, which is faster, failed: {}",
                self.cause(|it| it == best)
            )
        };
        (best != taken.transport.name()).then(|| (best.clone(), because()))
    }

    fn local_missed(&self, taken: &Resource) -> Option<(String, String)> {
        if !self.same_host || is_local(taken) {
            return None;
        }
        let Some(local) = self.context.resources().iter().find(|it| is_local(it)) else {
            let because = self.context.modules().why_no_local(self.context.config())?;
            return Some((String::new(), because));
        };
        // A NIC may well outrun a slow local transport.
        if time(taken) < time(local) && !taken.device.flags.contains(DeviceFlags::INTRA_NODE) {
            return None;
        }
        let name = local.transport.name();
        let because = format!("{name} cannot reach it: {}", self.cause(|it| it == name));
        Some((name.to_owned(), because))
    }
}
