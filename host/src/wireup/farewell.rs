//! Whether a peer that closed in order was heard to the end.

/// What a peer's `Goodbye` frames have said, on all of its connections.
#[derive(Default)]
pub(crate) struct Farewell {
    has_cut_stream: bool,
    came_aside: bool,
    came_by_lane: bool,
}

impl Farewell {
    pub fn hear(&mut self, cut: bool, aside: bool) {
        self.has_cut_stream |= cut;
        self.came_aside |= aside;
        self.came_by_lane |= !aside;
    }

    /// Why the end of what it sent may be missing. Only the lane's `Goodbye` follows all its messages.
    pub fn loss(&self) -> Option<&'static str> {
        if self.has_cut_stream {
            return Some("in the middle of a write to a stream");
        }
        (self.came_aside && !self.came_by_lane).then_some("after its lane was lost")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_goodbye_beside_the_lane_vouches_for_nothing_in_either_order() {
        let is_whole = |asides: &[bool]| {
            let mut farewell = Farewell::default();
            asides.iter().for_each(|&aside| farewell.hear(false, aside));
            farewell.loss().is_none()
        };
        assert!(is_whole(&[false]) && is_whole(&[true, false]) && is_whole(&[false, true]));
        assert!(!is_whole(&[true]) && !is_whole(&[true, true]));
    }
}
