//! How large a workspace is.

use crate::error::{Error, Result};
use crate::units::MIB;

pub(super) const VARIABLE: &str = "CUBLAS_WORKSPACE_CONFIG";

/// What cuBLAS recommends.
pub(super) fn default_bytes(compute_major: u32) -> usize {
    if compute_major >= 9 { 32 * MIB } else { 4 * MIB }
}

/// The sum over each `:SIZE:COUNT`, with sizes in KiB. `None` if the text is not of that form.
///
/// Spaces, a line's end and quotes around it all are taken as a shell or an `.env` file leaves
/// them.
pub(super) fn parse(text: &str) -> Result<Option<usize>> {
    let bare = text.trim().trim_matches(['"', '\'']).trim();
    let Some(fields) = bare.strip_prefix(':') else { return Ok(None) };
    let fields: Vec<_> = fields.split(':').map(str::trim).collect();
    let is_number = |field: &&str| !field.is_empty() && field.bytes().all(|it| it.is_ascii_digit());
    if fields.len() % 2 != 0 || !fields.iter().all(is_number) {
        return Ok(None);
    }
    let bytes = fields.chunks_exact(2).try_fold(0usize, |sum, pair| {
        let (kib, count): (usize, usize) = (pair[0].parse().ok()?, pair[1].parse().ok()?);
        sum.checked_add(kib.checked_mul(count)?.checked_mul(1024)?)
    });
    let problem = || format!("is {bare:?}, which is more bytes than 64 bits can count");
    bytes.map(Some).ok_or_else(|| Error::setting(VARIABLE, problem()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_multiplied_by_their_counts_and_added() {
        let sizes = [":4096:8", ":16:8", ":4096:2:16:8", ":0:0"].map(|it| parse(it).unwrap());
        assert_eq!(sizes, [32 * MIB, 128 << 10, 8 * MIB + (128 << 10), 0].map(Some));
    }

    #[test]
    fn spaces_quotes_and_line_ends_change_nothing() {
        for text in [" :4096:8 ", ":4096:8\r\n", "\":4096:8\"", "':4096:8'", ": 4096 : 08"] {
            assert_eq!(parse(text).unwrap(), Some(32 * MIB), "{text:?}");
        }
    }

    #[test]
    fn anything_else_is_not_guessed_at() {
        let texts = ["4096:8", ":4096", ":4096:8:16", ":4096:8:", "::", ":-1:8", ":+1:8", ":4M:8"];
        for text in texts.into_iter().chain([":4 096:8", ":４:8", "x:4096:8", ":", "\""]) {
            assert_eq!(parse(text).unwrap(), None, "{text:?}");
        }
    }

    #[test]
    fn each_way_to_overflow_is_refused_by_name() {
        let half = format!(":{}:1", 1u64 << 53);
        assert_eq!(parse(&half).unwrap(), Some(1 << 63));
        let in_kib = format!(":{}:1", 1u64 << 54);
        for text in [":99999999999999999999:1", ":4294967296:4294967296", &in_kib, &half.repeat(2)]
        {
            let message = parse(text).unwrap_err().to_string();
            assert!(message.contains(VARIABLE) && message.contains(text), "{message}");
        }
    }
}
