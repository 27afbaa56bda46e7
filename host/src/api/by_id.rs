//! The handlers of active messages, by id. One is out of its place while it runs, and may meanwhile
//! be replaced or removed.

use rustc_hash::FxHashMap;

/// The ids below this, which most programs keep to, need no hashing.
const LISTED: usize = 256;

#[derive(Default)]
enum Place<H> {
    #[default]
    Vacant,
    Lent,
    Filled(H),
}

pub(super) struct ById<H> {
    listed: Vec<Place<H>>,
    others: FxHashMap<u32, Place<H>>,
}

impl<H> Default for ById<H> {
    fn default() -> Self {
        Self {
            listed: Vec::new(),
            others: FxHashMap::default(),
        }
    }
}

impl<H> Place<H> {
    /// Gives the handler that was here.
    #[inline(always)]
    fn replace(&mut self, with: Self) -> Option<H> {
        match std::mem::replace(self, with) {
            Self::Filled(handler) => Some(handler),
            Self::Vacant | Self::Lent => None,
        }
    }
}

impl<H> ById<H> {
    #[inline(always)]
    fn place(&mut self, id: u32) -> Option<&mut Place<H>> {
        #[cold]
        #[inline(never)]
        fn other<H>(others: &mut FxHashMap<u32, Place<H>>, id: u32) -> Option<&mut Place<H>> {
            others.get_mut(&id)
        }
        (self.listed.get_mut(id as usize)).or_else(|| other(&mut self.others, id))
    }

    pub fn contains(&mut self, id: u32) -> bool {
        (self.place(id)).is_some_and(|place| !matches!(place, Place::Vacant))
    }

    /// Gives the earlier one, unless that is lent.
    pub fn insert(&mut self, id: u32, handler: H) -> Option<H> {
        let place = match id as usize {
            index @ ..LISTED => {
                let length = self.listed.len().max(index + 1);
                self.listed.resize_with(length, Place::default);
                &mut self.listed[index]
            }
            _ => self.others.entry(id).or_default(),
        };
        place.replace(Place::Filled(handler))
    }

    /// Gives the handler, unless that is lent.
    pub fn remove(&mut self, id: u32) -> Option<H> {
        let handler = self.place(id)?.replace(Place::Vacant);
        self.others.remove(&id);
        handler
    }

    #[inline(always)]
    pub fn lend(&mut self, id: u32) -> Option<H> {
        let place = self.place(id).filter(|it| matches!(it, Place::Filled(_)))?;
        place.replace(Place::Lent)
    }

    /// Puts a lent handler back, or returns it if it has lost its place.
    #[inline(always)]
    pub fn give_back(&mut self, id: u32, handler: H) -> Option<H> {
        match self.place(id) {
            Some(place @ Place::Lent) => place.replace(Place::Filled(handler)),
            _ => Some(handler),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lent_handler_comes_back_unless_it_was_replaced_or_removed() {
        let mut table = ById::default();
        for id in [7, 0, 255, 256, u32::MAX] {
            assert!(!table.contains(id));
            assert_eq!((table.insert(id, 'a'), table.lend(id)), (None, Some('a')));
            assert!(table.contains(id) && table.lend(id).is_none());
            assert_eq!(
                (table.give_back(id, 'a'), table.lend(id)),
                (None, Some('a'))
            );
            assert_eq!(
                (table.insert(id, 'b'), table.give_back(id, 'a')),
                (None, Some('a'))
            );
            assert_eq!((table.lend(id), table.remove(id)), (Some('b'), None));
            assert_eq!(
                (table.give_back(id, 'b'), table.contains(id)),
                (Some('b'), false)
            );
        }
        assert!(table.others.is_empty());
    }
}
