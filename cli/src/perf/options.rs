//! The options that describe tests, on the command line or in a batch file.

use anyhow::{Context, Result, anyhow, ensure};
use clap::ValueEnum;

use super::case::{Case, Layout, MAX_PIECES, Placement, Style, Test};

#[derive(clap::Args)]
#[command(next_help_heading = "Test options, which the server takes from the client")]
pub struct Options {
    /// The test to run
    #[arg(short, long, ignore_case = true)]
    pub test: Option<Test>,
    /// A size (64k), a sweep (1..64M), or the pieces of one message (16,48,8k or 1k:16)
    #[arg(short, long, default_value = "8", value_parser = Sizes::parse)]
    size: Sizes,
    /// The factor between the sizes of a sweep
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u16).range(2..), value_name = "N")]
    step: u16,
    /// Iterations to measure [default: about a second's worth, at most 1000000]
    #[arg(short = 'n', long, value_name = "N")]
    iterations: Option<u64>,
    /// Iterations to warm up with, for at most a tenth of a second
    #[arg(short, long, default_value_t = 10_000, value_name = "N")]
    warmup: u64,
    /// Operations in flight [default: 32 for tag_bw, tag_sync_bw, ucp_put_bw and ucp_am_bw, else 1]
    #[arg(short = 'O', long, value_name = "N")]
    window: Option<usize>,
    /// contig or iov, for sending and then receiving
    #[arg(short = 'D', long, default_value = "contig", value_parser = pair::<Layout>, value_name = "LAYOUT[,LAYOUT]")]
    layout: [Layout; 2],
    /// Where the buffers live, for sending and then receiving: host, cuda, cuda-managed, rocm or rocm-managed
    #[arg(short, long, default_value = "host", value_parser = pair::<Placement>, value_name = "TYPE[,TYPE]")]
    memory: [Placement; 2],
    #[command(flatten)]
    style: Style,
    /// Accepted for ucx_perftest's scripts; each thread has a worker of its own, without locks
    #[arg(short = 'M', value_parser = ["single", "serialized", "multi"], value_name = "MODE")]
    thread_mode: Option<String>,
    /// Accepted for ucx_perftest's scripts; wake-up is always available
    #[arg(short = 'I')]
    wakeup: bool,
    /// Accepted for ucx_perftest's scripts; error handling is always on
    #[arg(short = 'e')]
    error_handling: bool,
    /// Accepted for ucx_perftest's scripts; memory is always registered before the test
    #[arg(short = 'B')]
    nonblocking_registration: bool,
}

impl Options {
    /// One checked case for each size.
    pub fn cases(&self, names: &[String]) -> Result<Vec<Case>> {
        let test = (self.test).context("no test was chosen; pass one, such as -t tag_lat")?;
        let messages = match &self.size {
            Sizes::Pieces(pieces) => vec![pieces.clone()],
            Sizes::Sweep(first, last) => {
                let next = |&size: &usize| {
                    let next = size
                        .saturating_mul(self.step.into())
                        .clamp(1, (*last).max(1));
                    (size < *last).then_some(next)
                };
                let sizes = std::iter::successors(Some(*first), next);
                sizes.map(|size| vec![size]).collect()
            }
        };
        let case = |pieces| {
            let case = Case {
                names: names.to_vec(),
                test,
                pieces,
                iterations: self.iterations,
                warmup: self.warmup,
                window: (self
                    .window
                    .filter(|&window| window > 0 && !test.is_ping_pong()))
                .unwrap_or(test.default_window()),
                layouts: self.layout,
                placements: self.memory,
                style: self.style.clone(),
            };
            case.check().map(|()| case)
        };
        messages.into_iter().map(case).collect()
    }
}

#[derive(Clone, Debug, PartialEq)]
enum Sizes {
    Pieces(Vec<usize>),
    Sweep(usize, usize),
}

impl Sizes {
    fn parse(text: &str) -> Result<Self> {
        if let Some((first, last)) = text.split_once("..") {
            let (first, last) = (size(first)?, size(last)?);
            ensure!(
                first <= last,
                "a sweep goes from the smaller size to the larger"
            );
            return Ok(Self::Sweep(first, last));
        }
        let mut pieces = Vec::new();
        for item in text.split(',') {
            let (length, count) = item.split_once(':').unwrap_or((item, "1"));
            let count: usize = count
                .trim()
                .parse()
                .context("expected a count after the colon")?;
            ensure!(
                count <= MAX_PIECES - pieces.len(),
                "a message has at most {MAX_PIECES} pieces"
            );
            pieces.extend(std::iter::repeat_n(size(length)?, count));
        }
        Ok(Self::Pieces(pieces))
    }
}

pub fn size(text: &str) -> Result<usize> {
    let bytes = polyrail_config::parse_size(text).and_then(|bytes| bytes.try_into().ok());
    bytes.with_context(|| format!("{text:?} is not a size such as 8, 64k or 1M"))
}

/// One value for both directions, or one for each.
fn pair<T: ValueEnum>(text: &str) -> Result<[T; 2]> {
    let one = |word: &str| {
        T::from_str(word.trim(), true).map_err(|_| {
            let values = T::value_variants().iter().filter_map(T::to_possible_value);
            let names = Vec::from_iter(values.map(|value| value.get_name().to_owned()));
            anyhow!("expected one of {}", names.join(", "))
        })
    };
    let (send, receive) = text.split_once(',').unwrap_or((text, text));
    Ok([one(send)?, one(receive)?])
}

#[cfg(test)]
mod tests {
    use super::Sizes;

    #[test]
    fn sizes_take_units_lists_repeats_and_ranges() {
        let parse = |text| Sizes::parse(text).ok();
        assert_eq!(parse("64 KiB"), Some(Sizes::Pieces(vec![65536])));
        assert_eq!(parse("16, 1k:2"), Some(Sizes::Pieces(vec![16, 1024, 1024])));
        assert_eq!(parse("0..1M"), Some(Sizes::Sweep(0, 1 << 20)));
        for bad in ["", "-1", "8,", "8x", "9..8", "1:4097", "1:", "1e99"] {
            assert_eq!(parse(bad), None, "{bad}");
        }
    }
}
