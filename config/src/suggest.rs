//! Finding the name that someone probably meant.

/// The candidate that is fewest edits away from `name`, ignoring letter case.
pub fn nearest<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let name = name.to_lowercase();
    candidates.into_iter().min_by_key(|candidate| {
        let candidate = candidate.to_lowercase();
        let edits = strsim::osa_distance(&name, &candidate);
        // Beyond a slip, a name that holds the other ("threshold") is the better guess.
        let unrelated = edits > 2 && !candidate.contains(&name) && !name.contains(&candidate);
        let shared = name.chars().filter(|c| candidate.contains(*c)).count();
        (unrelated, edits, std::cmp::Reverse(shared))
    })
}

/// Whether `name` looks like a slip of the fingers for `valid`, rather than another word.
pub(crate) fn is_slip(name: &str, valid: &str) -> bool {
    let slack = match valid.len() {
        0..=2 => 0,
        3..=5 => 1,
        _ => 2,
    };
    strsim::osa_distance(name, valid) <= slack
}
