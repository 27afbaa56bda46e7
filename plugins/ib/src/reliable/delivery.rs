//! Knowing how many of a link's messages the peer's device has.
//!
//! Most sends ask for no completion, so two other things vouch for them. Credits come back for the
//! messages that the peer's host has taken. And a queue pair works in order, so any work request
//! that succeeds confirms every message posted before it.

use polyrail_plugin_api::optional::Position;

#[derive(Default)]
pub struct Receipts {
    /// In messages.
    position: Position,
    /// Messages whose credits are back.
    repaid: u64,
    /// The serial number of a signalled work request, and the messages that it will confirm.
    asked: Option<(u64, u64)>,
}

impl Receipts {
    pub fn position(&self) -> Position {
        self.position
    }

    pub fn is_all_delivered(&self) -> bool {
        self.position.delivered == self.position.sent
    }

    pub fn is_asking(&self) -> bool {
        self.asked.is_some()
    }

    #[inline]
    pub fn note_send(&mut self) {
        self.position.sent += 1;
    }

    /// The peer chooses `credits`, so they count only up to what was sent.
    #[inline]
    pub fn note_credits(&mut self, credits: u8) {
        self.repaid = self.position.sent.min(self.repaid + u64::from(credits));
        self.position.delivered = self.position.delivered.max(self.repaid);
    }

    /// The work request `serial` is signalled, and behind every message so far.
    pub fn note_question(&mut self, serial: u64) {
        self.asked = Some((serial, self.position.sent));
    }

    #[inline]
    pub fn note_success(&mut self, serial: u64) {
        if let Some((_, count)) = self.asked.take_if(|asked| asked.0 <= serial) {
            self.position.delivered = self.position.delivered.max(count);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after_sending(count: usize) -> Receipts {
        let mut receipts = Receipts::default();
        (0..count).for_each(|_| receipts.note_send());
        receipts
    }

    #[test]
    fn an_answer_confirms_only_what_came_before_its_question() {
        let mut receipts = after_sending(3);
        receipts.note_question(4);
        receipts.note_send();
        receipts.note_success(3);
        assert_eq!(receipts.position().delivered, 0);
        receipts.note_success(4);
        assert_eq!(receipts.position().delivered, 3);
    }

    #[test]
    fn credits_and_answers_do_not_count_a_message_twice() {
        let mut receipts = after_sending(5);
        receipts.note_question(6);
        receipts.note_success(6);
        (0..5).for_each(|_| receipts.note_send());
        receipts.note_credits(6);
        assert_eq!(receipts.position().delivered, 6);
        receipts.note_credits(64);
        receipts.note_send();
        assert_eq!(receipts.position().delivered, 10);
    }
}
