//! Put, get and the registrations that guard them.

use super::wakeup;
use crate::case::{Case, Must, Step, Stop, ensure, explained, needs};
use crate::rig::Direction::{self, Get, Put};
use crate::rig::{Area, FAR, LONGEST, Mode, NEAR, Rig, Way, pattern};
use polyrail_loader::abi::{Access, Capabilities, MAX_KEY, Status};

pub(super) const CASES: &[Case] = &[
    Case {
        name: "put.alignment",
        rule: "A complete put has written exactly its bytes, at any alignment, with no call by the peer.",
        run: |rig| alignment(rig, Put),
    },
    Case {
        name: "put.limit",
        rule: "A put of `max_put` bytes (tried up to 8 MiB) works.",
        run: |rig| limit(rig, Put),
    },
    Case {
        name: "put.many",
        rule: "Many puts can be started at once, and each completes once.",
        run: |rig| many(rig, Put),
    },
    Case {
        name: "get.alignment",
        rule: "A complete get has read exactly its bytes, at any alignment, with no call by the peer.",
        run: |rig| alignment(rig, Get),
    },
    Case {
        name: "get.limit",
        rule: "A get of `max_get` bytes (tried up to 8 MiB) works.",
        run: |rig| limit(rig, Get),
    },
    Case {
        name: "get.many",
        rule: "Many gets can be started at once, and each completes once.",
        run: |rig| many(rig, Get),
    },
    Case {
        name: "one_sided.disconnect",
        rule: "`disconnect` hands back the tokens of puts and gets in flight.",
        run: disconnect,
    },
    Case {
        name: "one_sided.wakeup",
        rule: "After `arm` returns `OK`, the completion of a put or get makes the descriptor readable.",
        run: wakes,
    },
    Case {
        name: "registration.every_interface",
        rule: "A registration serves every interface on its device, also one opened later.",
        run: every_interface,
    },
    Case {
        name: "registration.bounds",
        rule: "A put or get that passes the end of a region fails, and changes nothing outside it.",
        run: bounds,
    },
    Case {
        name: "registration.access",
        rule: "A put or get that the registration does not allow fails.",
        run: access,
    },
    Case {
        name: "registration.revoked",
        rule: "Once `deregister_memory` returns, no peer can touch the memory.",
        run: revoked,
    },
    Case {
        name: "registration.malformed_key",
        rule: "A peer's key is untrusted: a malformed one fails and does no harm.",
        run: malformed_key,
    },
];

pub(super) const OPEN: Access =
    Access(Access::LOCAL_WRITE.0 | Access::REMOTE_READ.0 | Access::REMOTE_WRITE.0);

/// A connection, with memory at both ends, for transfers in one direction.
pub(super) struct Lane {
    pub way: Way,
    direction: Direction,
    pub local: Area,
    pub remote: Area,
    longest: usize,
}

impl Lane {
    /// Makes one whose peer is away, and tries one transfer.
    pub fn new(rig: &mut Rig, direction: Direction, length: usize) -> Step<Self> {
        let longest = longest(rig, direction);
        needs(longest > 0, &format!("{direction:?}").to_lowercase())?;
        let lane = Self {
            way: {
                rig.ends[FAR].mode = Mode::Spinning;
                rig.link()?
            },
            direction,
            local: rig.area(NEAR, length, Access::LOCAL_WRITE)?,
            remote: rig.area(FAR, length, OPEN)?,
            longest,
        };
        rig.ends[FAR].mode = Mode::Away;
        let capabilities = rig.ends[NEAR].device.capabilities;
        let may_be_denied = direction == Get || capabilities.contains(Capabilities::CPU_PUT);
        let started = lane.start(rig, 0, 0, 1)?;
        match rig.finish(lane.way, started)? {
            // The system may keep one process out of another; the host then uses messages.
            Err(error) if error.status() == Status::DENIED && may_be_denied => {
                let call = format!("{direction:?}").to_lowercase();
                Err(Stop::NotApplicable(format!(
                    "{call} is denied here: {error}"
                )))
            }
            result => result.must("a first transfer").map(|_| lane),
        }
    }

    fn start(
        &self,
        rig: &mut Rig,
        local: usize,
        remote: usize,
        length: usize,
    ) -> Step<polyrail_loader::driver::Result<usize>> {
        let (local, remote) = ((&self.local, local), (&self.remote, remote));
        rig.transfer(self.way, self.direction, local, remote, length)
    }

    /// Runs `(local offset, remote offset, length)` transfers at once, and checks every byte.
    pub fn check(&self, rig: &mut Rig, transfers: &[(usize, usize, usize)]) -> Step {
        let (source, target) = match self.direction {
            Put => (&self.local, &self.remote),
            Get => (&self.remote, &self.local),
        };
        let fresh = pattern::bytes(rig.ends[NEAR].ledger.operations.len(), source.length);
        source.write(0, &fresh);
        let (before, mut expected) = (source.read_with_margins(), target.read_with_margins());
        let margin = (expected.len() - target.length) / 2;
        let mut started = Vec::new();
        for &(local, remote, length) in transfers {
            let (from, to) = match self.direction {
                Put => (local, remote),
                Get => (remote, local),
            };
            expected[margin + to..][..length].copy_from_slice(&fresh[from..][..length]);
            started.push(self.start(rig, local, remote, length)?);
        }
        let (local, remote, length) = transfers[0];
        let what = format!("{length} bytes at local offset {local} and remote offset {remote}");
        for started in started {
            rig.finish(self.way, started)?.must(&what)?;
        }
        if let Some(at) = pattern::first_difference(&target.read_with_margins(), &expected) {
            let at = at as isize - margin as isize;
            return Err(Stop::Failed(format!("after {what}, byte {at} is wrong")));
        }
        ensure!(source.read_with_margins() == before, "its source changed");
        Ok(())
    }

    /// Checks that a transfer fails and leaves the peer's memory as it was.
    fn refuses(&self, rig: &mut Rig, remote: usize, length: usize, what: &str) -> Step {
        self.local.write(0, &pattern::bytes(3, self.local.length));
        let inside = remote.min(self.remote.length)..self.remote.length;
        let before = self.remote.read_with_margins();
        // The part of an overlong put that is inside the region may land.
        let partly = self
            .remote
            .after_writing(inside.start, &self.local.read()[..inside.len().min(length)]);
        rig.ends[FAR].mode = Mode::Spinning;
        let started = self.start(rig, 0, remote, length)?;
        let result = rig.finish(self.way, started)?;
        let after = self.remote.read_with_margins();
        let unharmed = after == before || (length > inside.len() && after == partly);
        ensure!(unharmed, "a put {what} changed the peer's memory");
        let call = format!("a {:?} {what}", self.direction).to_lowercase();
        match result {
            Ok(_) => Err(Stop::Failed(format!("{call} succeeded"))),
            Err(error) => explained(&call, &error),
        }
    }
}

fn longest(rig: &Rig, direction: Direction) -> usize {
    let limits = [NEAR, FAR].map(|end| rig.ends[end].device.one_sided);
    let limits = limits.map(|it| {
        if direction == Put {
            it.max_put
        } else {
            it.max_get
        }
    });
    limits.into_iter().fold(LONGEST, usize::min)
}

/// Runs `check` on a new lane in each direction that works here.
fn each_direction(rig: &mut Rig, check: impl Fn(&mut Rig, Lane) -> Step) -> Step {
    let (mut ran, mut reasons) = (false, Vec::new());
    for direction in [Put, Get] {
        match Lane::new(rig, direction, 4096) {
            Ok(lane) => check(rig, lane).map(|()| ran = true)?,
            Err(Stop::NotApplicable(reason)) => reasons.push(reason),
            Err(failure) => return Err(failure),
        }
    }
    ran.then_some(())
        .ok_or_else(|| Stop::NotApplicable(reasons.join(", and ")))
}

fn registered(rig: &mut Rig, check: impl Fn(&mut Rig, Lane) -> Step) -> Step {
    needs(rig.transport().has_registration(), "registration table")?;
    each_direction(rig, check)
}

fn alignment(rig: &mut Rig, direction: Direction) -> Step {
    let lane = Lane::new(rig, direction, 9000)?;
    for length in [1, 2, 3, 4, 7, 8, 9, 63, 255, 4097, 8191] {
        for (local, remote) in [(0, 0), (1, 0), (0, 3), (5, 2), (7, 7)] {
            lane.check(rig, &[(local, remote, lane.longest.min(length))])?;
        }
    }
    lane.check(rig, &[(8999, 8999, 1)])
}

fn limit(rig: &mut Rig, direction: Direction) -> Step {
    let lane = Lane::new(rig, direction, longest(rig, direction) + 3)?;
    lane.check(rig, &[(1, 3, lane.longest)])
}

fn burst(lane: &Lane) -> Vec<(usize, usize, usize)> {
    Vec::from_iter((0..400).map(|index| (index * 10, index * 10 + 1, lane.longest.min(9))))
}

fn many(rig: &mut Rig, direction: Direction) -> Step {
    let lane = Lane::new(rig, direction, 4096)?;
    lane.check(rig, &burst(&lane))
}

fn disconnect(rig: &mut Rig) -> Step {
    each_direction(rig, |rig, lane| {
        for (local, remote, length) in burst(&lane).into_iter().take(20) {
            lane.start(rig, local, remote, length)?.must("a transfer")?;
        }
        rig.ends[NEAR].disconnect(lane.way.out)
    })
}

fn wakes(rig: &mut Rig) -> Step {
    wakeup::applies(rig)?;
    each_direction(rig, |rig, lane| {
        wakeup::fall_asleep(rig, NEAR)?;
        lane.check(rig, &burst(&lane))
    })
}

fn every_interface(rig: &mut Rig) -> Step {
    registered(rig, |rig, mut lane| {
        let (from, to) = (rig.sibling(NEAR)?, rig.sibling(FAR)?);
        lane.way = rig.connect(from, to)?;
        lane.check(rig, &[(0, 0, lane.longest.min(100))])
    })
}

fn bounds(rig: &mut Rig) -> Step {
    for offset in [4095, 4096] {
        registered(rig, |rig, lane| {
            lane.refuses(rig, offset, 2, "past the end of a region")
        })?;
    }
    Ok(())
}

fn access(rig: &mut Rig) -> Step {
    registered(rig, |rig, mut lane| {
        let access = match lane.direction {
            Put => Access::REMOTE_READ,
            Get => Access::REMOTE_WRITE,
        };
        lane.remote = rig.area(FAR, 4096, access | Access::LOCAL_WRITE)?;
        lane.refuses(rig, 0, 8, "that the registration does not allow")
    })
}

fn revoked(rig: &mut Rig) -> Step {
    registered(rig, |rig, lane| {
        rig.deregister(&lane.remote);
        lane.refuses(rig, 0, 8, "after deregistration")
    })
}

fn malformed_key(rig: &mut Rig) -> Step {
    for key in [vec![], vec![0xff], vec![0xff; MAX_KEY + 1]] {
        registered(rig, |rig, mut lane| {
            lane.remote.remote_key.clone_from(&key);
            lane.refuses(rig, 0, 8, &format!("with a key of {} bytes", key.len()))
        })?;
    }
    Ok(())
}
