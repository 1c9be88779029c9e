//! Reads the types of a `.BTF` section. Every walk is bounded, since the types may form cycles.

use crate::program::{Field, Type};

const MAGIC: u32 = 0x0001_eb9f;
const MAX_DEPTH: u32 = 16;
const MAX_NAME: usize = 512;

const INT: u32 = 1;
pub const POINTER: u32 = 2;
pub const ARRAY: u32 = 3;
pub const STRUCT: u32 = 4;
const UNION: u32 = 5;
const ENUM: u32 = 6;
const VARIABLE: u32 = 14;
const SECTION: u32 = 15;
const FLOAT: u32 = 16;
const ENUM64: u32 = 19;

/// Word `index` of `bytes`.
pub fn word(bytes: &[u8], index: usize) -> Option<u32> {
    bytes
        .as_chunks()
        .0
        .get(index)
        .map(|word| u32::from_le_bytes(*word))
}

/// The part of a section whose offset and length are at word `index` of its header.
pub fn part(section: &[u8], index: usize) -> Option<&[u8]> {
    (word(section, 0)? == MAGIC).then_some(())?;
    let (header, body) = section.split_at_checked(word(section, 1)? as usize)?;
    body.get(word(header, index)? as usize..)?
        .get(..word(header, index + 1)? as usize)
}

#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    name: u32,
    pub kind: u32,
    flag: bool,
    /// A size, or another type, depending on the kind.
    pub word: u32,
    rest: &'a [u8],
}

impl Record<'_> {
    /// A struct's members, or a section's variables.
    pub fn triples(&self) -> impl Iterator<Item = [u32; 3]> {
        let triples = self.rest.as_chunks::<12>().0.iter();
        triples.map(|triple| [0, 1, 2].map(|index| word(triple, index).unwrap_or(0)))
    }

    /// An array's element type and length.
    pub fn array(&self) -> Option<(u32, u32)> {
        (self.kind == ARRAY).then_some((word(self.rest, 0)?, word(self.rest, 2)?))
    }
}

#[derive(Debug, Default)]
pub struct Btf<'a> {
    records: Vec<Record<'a>>,
    strings: &'a [u8],
}

impl<'a> Btf<'a> {
    pub fn parse(section: &'a [u8]) -> Option<Self> {
        let (mut types, strings) = (part(section, 2)?, part(section, 4)?);
        let mut records = Vec::new();
        while !types.is_empty() {
            let info = word(types, 1)?;
            let (kind, count) = (info >> 24 & 31, info as u16 as usize);
            let length = match kind {
                INT | VARIABLE | 17 => 4,
                ARRAY => 12,
                STRUCT | UNION | SECTION | ENUM64 => 12 * count,
                ENUM | 13 => 8 * count,
                POINTER | 7..=12 | FLOAT | 18 => 0,
                _ => return None,
            };
            let rest = types.get(12..12 + length)?;
            records.push(Record {
                name: word(types, 0)?,
                kind,
                flag: info >> 31 == 1,
                word: word(types, 2)?,
                rest,
            });
            types = &types[12 + length..];
        }
        Some(Self { records, strings })
    }

    /// Long strings are cut short.
    pub fn string(&self, offset: u32) -> String {
        let rest = self.strings.get(offset as usize..).unwrap_or_default();
        let bytes: Vec<u8> = rest
            .iter()
            .copied()
            .take(MAX_NAME)
            .take_while(|&byte| byte != 0)
            .collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    fn record(&self, id: u32) -> Option<Record<'a>> {
        self.records.get((id as usize).checked_sub(1)?).copied()
    }

    /// The type behind any typedefs, qualifiers and tags.
    pub fn resolve(&self, mut id: u32) -> Option<Record<'a>> {
        for _ in 0..2 * MAX_DEPTH {
            match self.record(id)? {
                Record {
                    kind: 8..=11 | 18,
                    word,
                    ..
                } => id = word,
                record => return Some(record),
            }
        }
        None
    }

    /// The name and type of each variable in an ELF section.
    pub fn variables(&self, section: &str) -> Vec<(String, u32)> {
        let mut sections = self.records.iter().filter(|record| record.kind == SECTION);
        let section = sections.find(|record| self.string(record.name) == section);
        let variables = section.into_iter().flat_map(Record::triples);
        let variables = variables
            .filter_map(|[id, ..]| self.record(id))
            .filter(|record| record.kind == VARIABLE);
        variables
            .take(4096)
            .map(|record| (self.string(record.name), record.word))
            .collect()
    }

    /// Spells a type out, in at most `*room` parts.
    pub fn layout(&self, id: u32, room: &mut u32) -> Option<Type> {
        self.layout_at(id, room, 0)
    }

    fn layout_at(&self, id: u32, room: &mut u32, depth: u32) -> Option<Type> {
        let record = self.resolve(id).filter(|_| depth < 2 * MAX_DEPTH)?;
        *room = room.saturating_sub(1);
        let size = record.word;
        Some(match record.kind {
            INT if matches!(size, 1 | 2 | 4 | 8) => Type::Integer {
                size,
                signed: word(record.rest, 0)? >> 24 & 1 == 1,
            },
            ENUM | ENUM64 => Type::of_size(size),
            POINTER => Type::of_size(8),
            ARRAY => {
                let (element, count) = record.array()?;
                let element = Box::new(self.layout_at(element, room, depth + 1)?);
                element.size().checked_mul(count)?;
                Type::Array { element, count }
            }
            STRUCT if depth < MAX_DEPTH => match self.fields(&record, room, depth) {
                Some(fields) => Type::Struct { size, fields },
                None => Type::Bytes(size),
            },
            INT | STRUCT | UNION | FLOAT => Type::Bytes(size),
            _ => return None,
        })
    }

    /// Nothing for a struct with bit fields, or one that there is no room to spell out.
    fn fields(&self, record: &Record<'_>, room: &mut u32, depth: u32) -> Option<Vec<Field>> {
        let field = |[name, id, bits]: [u32; 3]| {
            (*room > 0 && bits % 8 == 0 && !(record.flag && bits >> 24 != 0)).then_some(())?;
            let (offset, layout) = (bits / 8, self.layout_at(id, room, depth + 1)?);
            (offset.checked_add(layout.size())? <= record.word).then_some(())?;
            let name = Some(self.string(name)).filter(|name| !name.is_empty());
            Some(Field {
                name: name.unwrap_or_else(|| format!("at{offset}")),
                offset,
                layout,
            })
        };
        record.triples().map(field).collect()
    }
}
