//! Reading a file, and telling its format by what is in it.

use std::fs::File;
use std::io::{self, Cursor, Read};
use std::path::Path;

use flate2::read::MultiGzDecoder;

use super::input::Input;
use super::{Problem, rmm};
use crate::cli::Progress;
use crate::units::Readable;

/// Of the file, once unpacked. Real ones reach hundreds of MB.
const MAX_BYTES: usize = 2 << 30;
/// A download may gzip a file that already is.
const MAX_GZIP_LAYERS: usize = 3;
/// The format is told from this many bytes.
const HEAD_BYTES: u64 = 1 << 14;
/// Progress is shown between pieces of this size.
const PIECE_BYTES: u64 = 1 << 20;

pub(super) enum Format {
    Pickle,
    Json,
    Rmm(rmm::Header),
}

/// All of it is unpacked first, so that a file that is damaged or too large is refused early.
pub(super) fn read(path: &Path, progress: &mut Progress) -> Result<(Format, Input), Problem> {
    let file = File::open(path).map_err(|error| format!("can't be opened: {error}"))?;
    if file.metadata().is_ok_and(|metadata| metadata.len() > MAX_BYTES as u64) {
        return Err(too_large());
    }
    let mut input: Box<dyn Read> = Box::new(file);
    for _ in 0..=MAX_GZIP_LAYERS {
        let mut head = Vec::new();
        input.by_ref().take(HEAD_BYTES).read_to_end(&mut head).map_err(describe)?;
        if head.starts_with(&[0x1f, 0x8b]) {
            input = Box::new(MultiGzDecoder::new(Cursor::new(head).chain(input)));
            continue;
        }
        let format = recognise(&as_utf8(head.clone()))?;
        return Ok((format, read_to_limit(head, input, progress)?));
    }
    Err(format!("is gzipped more than {MAX_GZIP_LAYERS} times over"))
}

/// PowerShell and spreadsheets save text as UTF-16. What has no byte-order mark stays as it is.
pub(super) fn as_utf8(mut bytes: Vec<u8>) -> Vec<u8> {
    let unit: fn([u8; 2]) -> u16 = match bytes[..] {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        [0xef, 0xbb, 0xbf, ..] => {
            bytes.drain(..3);
            return bytes;
        }
        _ => return bytes,
    };
    let letters = char::decode_utf16(bytes[2..].as_chunks().0.iter().copied().map(unit));
    String::from_iter(letters.map(|it| it.unwrap_or(char::REPLACEMENT_CHARACTER))).into_bytes()
}

fn read_to_limit(
    mut piece: Vec<u8>,
    mut rest: impl Read,
    progress: &mut Progress,
) -> Result<Input, Problem> {
    let mut input = Input::default();
    while !piece.is_empty() {
        input.push(std::mem::replace(&mut piece, Vec::with_capacity(PIECE_BYTES as usize)));
        if input.len() > MAX_BYTES {
            return Err(too_large());
        }
        progress.update(|| format!("read {} of the file", Readable(input.len())));
        rest.by_ref().take(PIECE_BYTES).read_to_end(&mut piece).map_err(describe)?;
    }
    Ok(input)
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
    format!("is over the limit of {}, unpacked", Readable(MAX_BYTES))
}

/// Names the things that people pass by mistake.
fn recognise(start: &[u8]) -> Result<Format, Problem> {
    let text = start.trim_ascii_start();
    let problem = match text {
        [] => "is empty",
        [0x80, ..] => return Ok(Format::Pickle),
        [b'P', b'K', 0..=8, ..] => {
            "is a zip archive: unpack it, save a spreadsheet as CSV, or if torch.save wrote it, \
             use torch.cuda.memory._dump_snapshot instead"
        }
        [b'B', b'Z', b'h', ..] | [0xfd, b'7', b'z', ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] => {
            "is compressed with something other than gzip: unpack it first"
        }
        _ if start.get(257..262) == Some(b"ustar") => "is a tar archive: unpack it first",
        [b'{' | b'[', ..] => return Ok(Format::Json),
        [b'<', ..] => "looks like a web page, not a snapshot",
        _ if text.starts_with(b"version https://git-lfs") => {
            "is a Git LFS pointer: fetch the file itself with `git lfs pull`"
        }
        _ => match rmm::Header::find(start) {
            Some(header) => return Ok(Format::Rmm(header)),
            None => {
                "is not a pickle of protocol 2 to 5, nor JSON, nor an RMM log with the header \
                 Thread,Time,Action,Pointer,Size,Stream"
            }
        },
    };
    Err(problem.into())
}
