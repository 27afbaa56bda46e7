use super::rails::REDIAL_PERIOD;
use super::search::HEAD_START;
use super::*;
use crate::Config;
use crate::wire::Identity;
use polyrail_loader::abi::{Costs, Reach};
use polyrail_loader::driver::Device;

/// A route to a peer that has the same two network devices as this worker.
struct Rig {
    route: Route,
    locals: Vec<Local>,
    tuning: Tuning,
    now: Instant,
}

impl Rig {
    fn new() -> Self {
        let locals = Vec::from_iter((0..2).map(|index| {
            let device = Device {
                name: format!("net{index}"),
                max_payload: 1 << 10,
                costs: Costs {
                    latency_ns: 1000,
                    bandwidth: 1 << 30,
                    ..Costs::default()
                },
                ..Device::default()
            };
            Local::new(index, "net", &device, false)
        }));
        let identity = Identity {
            worker: 1,
            secret: 2,
            host: 3,
        };
        let entries = locals.iter().map(|it| it.entry(vec![it.resource as u8]));
        let address = Address::new(identity, entries.collect());
        let tuning = Tuning::from(&Config::defaults());
        let reach = |local: usize, remote: &[u8]| match remote == [local as u8] {
            true => Ok(Reach::DIRECT),
            false => Err("another network".to_owned()),
        };
        let plan = Plan {
            selection: crate::select::select(&locals, &address, false, &tuning, reach),
            address,
            failures: Vec::new(),
        };
        Self {
            route: Route::new(Some(Box::new(plan))),
            locals,
            tuning,
            now: Instant::now(),
        }
    }

    /// Reports events, and gives the actions that follow. Candidate `n` gets connection `n`.
    fn after(&mut self, events: impl IntoIterator<Item = RouteEvent>) -> Vec<Action> {
        let (locals, tuning) = (&self.locals, &self.tuning);
        let (node, mut actions) = (Node { locals, tuning }, Vec::new());
        for event in events {
            self.route.handle(event, node, self.now).unwrap();
        }
        while let Some(action) = self.route.next_action(node, self.now) {
            match action {
                Action::Dial { candidate } => {
                    let result = Ok(ConnectionId(candidate as u32));
                    let dialed = RouteEvent::Dialed { candidate, result };
                    self.route.handle(dialed, node, self.now).unwrap();
                }
                Action::Drop(id) | Action::TimedOut(id) => _ = self.route.remove(id),
                _ => {}
            }
            let gave_up = action == Action::GiveUp;
            actions.push(action);
            if gave_up {
                break;
            }
        }
        self.route.newly_protected(node);
        actions
    }

    fn with_both_rails() -> Self {
        let mut rig = Self::new();
        rig.after([RouteEvent::Wanted]);
        rig.after(answer(0));
        rig.after(answer(1));
        assert_eq!(rig.route.carriers().count(), 2);
        rig
    }
}

fn answer(id: u32) -> [RouteEvent; 2] {
    let (connection, resource, wait) = (ConnectionId(id), id as u16, false);
    let welcome = RouteEvent::Welcome {
        connection,
        resource,
        wait,
    };
    [RouteEvent::Connected(connection), welcome]
}

fn dial(candidate: usize) -> Action {
    Action::Dial { candidate }
}

#[test]
fn nothing_is_dialled_until_it_is_wanted_and_a_slow_candidate_is_raced() {
    let mut rig = Rig::new();
    assert_eq!(rig.after([]), []);
    assert_eq!(rig.after([RouteEvent::Wanted]), [dial(0)]);
    rig.now += HEAD_START;
    assert_eq!(rig.after([]), [dial(1)]);
    assert_eq!(rig.after(answer(1)), []);
    rig.now += HEAD_START;
    let actions = rig.after([]);
    assert!(
        actions.contains(&Action::Ready(ConnectionId(1))),
        "{actions:?}"
    );
    assert!(actions.contains(&Action::Drop(ConnectionId(0))));
}

#[test]
fn only_a_machine_that_does_not_answer_times_out() {
    for connected in [false, true] {
        let mut rig = Rig::new();
        rig.after([RouteEvent::Wanted]);
        rig.now += HEAD_START;
        rig.after([]);
        rig.after(connected.then_some(RouteEvent::Connected(ConnectionId(0))));
        rig.now += 2 * rig.tuning.connect_timeout;
        assert_eq!(rig.after([]).contains(&Action::GiveUp), !connected);
    }
}

#[test]
fn a_lost_rail_is_dialled_again_with_no_traffic() {
    let mut rig = Rig::with_both_rails();
    assert_eq!(rig.route.patience(rig.now), None);
    let lost = ConnectionId(1);
    assert_eq!(rig.route.on_lost(lost, "cut", rig.now), Loss::Survivable);
    assert_eq!(rig.route.remove(lost), Some((false, "cut".to_owned())));
    assert_eq!(rig.after([]), []);
    assert_eq!(rig.route.patience(rig.now), Some(REDIAL_PERIOD));
    rig.now += REDIAL_PERIOD;
    assert_eq!(rig.after([]), [dial(1)]);
    rig.now += REDIAL_PERIOD;
    assert_eq!(rig.after([]), [Action::Drop(lost), dial(1)]);
    rig.after(answer(1));
    assert_eq!(
        (rig.route.rails(), rig.route.patience(rig.now)),
        (&[lost][..], None)
    );
}

#[test]
fn the_loss_of_the_last_rail_is_fatal() {
    let mut rig = Rig::with_both_rails();
    let losses = [0, 1].map(|id| rig.route.on_lost(ConnectionId(id), "cut", rig.now));
    assert_eq!(losses, [Loss::Survivable, Loss::Fatal]);
}
