//! Which memory can be cached, by the kernel's list of mappings.
#![forbid(unsafe_code)]

use crate::Span;
use std::fs::File;
use std::io::{BufRead, BufReader};

/// The whole mappings that hold `pages`, if all are writable, private and anonymous. Otherwise it
/// fails with the one that is not, or else with the pages.
///
/// A file's pages can be replaced from outside the process, with no report. And watching only a
/// part of a mapping would split it, after which the program could no longer `mremap` it.
pub fn around(pages: &Span) -> Result<Span, Span> {
    let list = File::open("/proc/self/maps").ok();
    (list.and_then(|list| find(BufReader::new(list), pages))).unwrap_or(Err(pages.clone()))
}

fn find(list: impl BufRead, pages: &Span) -> Option<Result<Span, Span>> {
    let mut found: Option<Span> = None;
    // Not by lines of text, as a file's name need not be UTF-8.
    for line in list.split(b'\n') {
        let line = line.ok()?;
        let line = String::from_utf8_lossy(&line);
        let mut fields = line.split_ascii_whitespace();
        let (start, end) = fields.next()?.split_once('-')?;
        let [start, end] = [start, end].map(|text| usize::from_str_radix(text, 16).ok());
        let (start, end) = (start?, end?);
        if end <= pages.start {
            continue;
        }
        let private = matches!(fields.next()?, "rw-p" | "rwxp");
        let anonymous = fields.nth(2)? == "0" || fields.next() == Some("/anon_hugepage");
        let so_far = found.get_or_insert(start..pages.start);
        if start > so_far.end {
            return None;
        } else if !private || !anonymous {
            return Some(Err(start..end));
        }
        so_far.end = end;
        if end >= pages.end {
            return found.map(Ok);
        }
    }
    None
}

/// The parts of the address space that stay the program's own.
#[derive(Default)]
pub struct Lasting {
    /// The mappings of its file.
    pub image: Vec<Span>,
    pub stack: Span,
    /// Where the heap that `brk` grows starts.
    pub heap: Option<usize>,
}

pub fn lasting() -> Lasting {
    let list = std::fs::read("/proc/self/maps").unwrap_or_default();
    let (program, mut found) = (std::env::current_exe().ok(), Lasting::default());
    for line in String::from_utf8_lossy(&list).lines() {
        let mut fields = line.splitn(6, ' ');
        let number = |text| usize::from_str_radix(text, 16).ok();
        let range = fields.next().and_then(|it| it.split_once('-'));
        let Some((start, end)) = range.and_then(|it| number(it.0).zip(number(it.1))) else {
            continue;
        };
        match fields.nth(4).unwrap_or_default().trim_start() {
            "[stack]" => found.stack = start..end,
            "[heap]" => found.heap = found.heap.or(Some(start)),
            path if program.as_deref() == Some(path.as_ref()) => found.image.push(start..end),
            _ => {}
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_unbroken_private_anonymous_memory_is_found() {
        let list = b"1000-2000 rw-p 00003000 fe:00 71   /bin/caf\xe9\n\
            2000-5000 rw-p 00000000 00:00 0 \n\
            5000-7000 rw-p 00000000 00:00 0    [heap]\n\
            8000-9000 rw-p 00000000 00:00 0 \n\
            9000-a000 r--p 00000000 00:00 0 \n\
            a000-b000 rw-s 00000000 00:01 9    /dev/zero (deleted)\n\
            200000-400000 rw-p 00000000 00:10 5  /anon_hugepage (deleted)\n";
        for (pages, whole) in [
            (0x3000..0x4000, Some(0x2000..0x5000)),
            (0x4000..0x6000, Some(0x2000..0x7000)),
            (0x201000..0x202000, Some(0x200000..0x400000)),
            (0x1000..0x3000, None),
            (0x6000..0x9000, None),
            (0x7000..0x9000, None),
            (0x8000..0xa000, None),
            (0xa000..0xb000, None),
            (0x3ff000..0x401000, None),
        ] {
            let found = find(&list[..], &pages).and_then(Result::ok);
            assert_eq!(found, whole, "{pages:x?}");
        }
        assert_eq!(
            find(&list[..], &(0x8000..0xa000)),
            Some(Err(0x9000..0xa000))
        );
    }
}
