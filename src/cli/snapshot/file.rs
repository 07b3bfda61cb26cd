//! Reading a file as a pickle's bytes, whatever its name says.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;

use super::Problem;
use crate::cli::Progress;
use crate::units::Readable;

/// Of the pickle, once unpacked. Real ones reach hundreds of MB.
const MAX_PICKLE_BYTES: usize = 2 << 30;
/// A download may gzip a file that already is.
const MAX_GZIP_LAYERS: usize = 3;
/// Progress is shown between pieces of this size.
const PIECE_BYTES: u64 = 1 << 20;

/// All of it is unpacked first, so that a file that is damaged or too large is refused early.
pub(super) fn read(path: &Path, progress: &mut Progress) -> Result<Vec<u8>, Problem> {
    let file = File::open(path).map_err(|error| format!("can't be opened: {error}"))?;
    if file.metadata().is_ok_and(|metadata| metadata.len() > MAX_PICKLE_BYTES as u64) {
        return Err(too_large());
    }
    let mut bytes: Box<dyn BufRead> = Box::new(BufReader::new(file));
    for _ in 0..=MAX_GZIP_LAYERS {
        match bytes.fill_buf().map_err(describe)? {
            [0x80, ..] => return read_to_limit(bytes, progress),
            [0x1f, 0x8b, ..] => bytes = Box::new(BufReader::new(MultiGzDecoder::new(bytes))),
            start => return Err(recognise(start).into()),
        }
    }
    Err(format!("is gzipped more than {MAX_GZIP_LAYERS} times over"))
}

fn read_to_limit(mut input: impl Read, progress: &mut Progress) -> Result<Vec<u8>, Problem> {
    let mut bytes = Vec::new();
    while input.by_ref().take(PIECE_BYTES).read_to_end(&mut bytes).map_err(describe)? > 0 {
        if bytes.len() > MAX_PICKLE_BYTES {
            return Err(too_large());
        }
        progress.update(|| format!("read {} of the snapshot", Readable(bytes.len())));
    }
    Ok(bytes)
}

fn describe(error: io::Error) -> Problem {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => {
            "is cut short: it ends in the middle of its gzip data".into()
        }
        io::ErrorKind::InvalidInput | io::ErrorKind::InvalidData => {
            format!("is damaged, and can't be unpacked: {error}")
        }
        _ => format!("can't be read: {error}"),
    }
}

fn too_large() -> Problem {
    format!("is over the limit of {} for a pickle", Readable(MAX_PICKLE_BYTES))
}

/// Names the things that people pass by mistake.
fn recognise(start: &[u8]) -> &'static str {
    let text = start.strip_prefix(b"\xef\xbb\xbf").unwrap_or(start).trim_ascii_start();
    match text {
        _ if start.is_empty() => "is empty",
        [b'P', b'K', ..] => {
            "is a zip archive, not a pickle: unpack it, or if torch.save wrote it, use \
             torch.cuda.memory._dump_snapshot instead"
        }
        [b'B', b'Z', b'h', ..] | [0xfd, b'7', b'z', ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] => {
            "is compressed with something other than gzip: unpack it first"
        }
        _ if start.get(257..262) == Some(b"ustar") => "is a tar archive: unpack it first",
        [b'{' | b'[', ..] => "looks like JSON; the snapshot must be a pickle",
        [b'<', ..] => "looks like a web page, not a pickle",
        _ if text.starts_with(b"version https://git-lfs") => {
            "is a Git LFS pointer: fetch the file itself with `git lfs pull`"
        }
        _ => "is not a pickle of protocol 2 to 5, nor a gzipped one",
    }
}
