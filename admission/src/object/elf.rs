//! The ELF side of reading an object.

use std::collections::{HashMap, HashSet};

use object::read::elf::{ElfFile64, ElfSection64};
use object::{
    Architecture, LittleEndian, Object as _, ObjectSection, ObjectSymbol, RelocationTarget,
    SectionIndex, SectionKind, SymbolKind,
};
use weft_abi::control::MAX_OBJECT;
use weft_abi::handler::{Event, region};
use weft_abi::map::MapKind;
use weft_abi::{MAX_MAPS, Plain};

use super::btf::Btf;
use super::{Function, Object, Place, Section, Symbol, decode, lines, maps};
use crate::program::Role;
use crate::{Policy, Refusal};

const MAX_SECTIONS: usize = 256;
const MAX_ENTRIES: usize = 64;
const MAX_NAME: usize = 128;

type File<'a> = ElfFile64<'a, LittleEndian>;
type ElfSection<'a, 'f> = ElfSection64<'a, 'f, LittleEndian>;

/// An object that is half read.
struct Reader<'a, 'f> {
    file: &'f File<'a>,
    object: Object<'a>,
    /// What each ELF section became.
    code: HashMap<SectionIndex, usize>,
    data: HashMap<SectionIndex, usize>,
    declarations: Option<SectionIndex>,
    /// Where the first value of each program array lies in `.maps`.
    program_arrays: Vec<(u64, usize)>,
}

impl<'a> Object<'a> {
    pub fn parse(bytes: &'a [u8], policy: &Policy) -> Result<Self, Refusal> {
        if bytes.len() > MAX_OBJECT {
            return Err(Refusal::new(
                format!("the object is over the limit of {MAX_OBJECT} bytes"),
                "remove its DWARF with `llvm-strip -g`, which keeps BTF",
            ));
        }
        let file = File::parse(bytes).map_err(Refusal::malformed)?;
        if file.architecture() != Architecture::Bpf {
            return Err(Refusal::malformed("it is built for another machine"));
        }
        if file.sections().count() > MAX_SECTIONS {
            return Err(Refusal::malformed(format!(
                "it has more than {MAX_SECTIONS} sections"
            )));
        }
        let contents = |name| {
            file.section_by_name(name)
                .and_then(|section| section.data().ok())
        };
        let btf = match contents(".BTF") {
            Some(section) => {
                Btf::parse(section).ok_or_else(|| Refusal::malformed("its BTF is corrupt"))?
            }
            None => Btf::default(),
        };
        let extension = contents(".BTF.ext").unwrap_or_default();
        if lines::asks_about_a_kernel(extension) {
            return Err(Refusal::new(
                "the object has CO-RE relocations that ask about a kernel's types",
                "there is no kernel here: remove the `bpf_core_*` tests",
            ));
        }
        let object = Object {
            sections: Vec::new(),
            entries: Vec::new(),
            main: 0,
            maps: Vec::new(),
            declared: HashMap::new(),
            btf,
            extension,
        };
        let mut reader = Reader {
            file: &file,
            object,
            code: HashMap::new(),
            data: HashMap::new(),
            declarations: None,
            program_arrays: Vec::new(),
        };
        file.sections()
            .try_for_each(|section| reader.read_section(&section))?;
        file.sections()
            .try_for_each(|section| reader.relocate(&section))?;
        reader.choose_main(policy)?;
        Ok(reader.object)
    }
}

fn name_of(name: object::Result<&[u8]>) -> String {
    let name = name.unwrap_or_default();
    String::from_utf8_lossy(&name[..name.len().min(MAX_NAME)]).into_owned()
}

impl<'a> Reader<'a, '_> {
    fn read_section(&mut self, section: &ElfSection<'a, '_>) -> Result<(), Refusal> {
        let name = name_of(section.name_bytes());
        let contents = section.data().map_err(Refusal::malformed)?;
        let symbols = || {
            let inside = self
                .file
                .symbols()
                .filter(|symbol| symbol.section_index() == Some(section.index()));
            inside
                .take(4096)
                .map(|symbol| (name_of(symbol.name_bytes()), symbol.address()))
                .collect::<HashMap<_, _>>()
        };
        let is_data = [".data", ".bss", ".rodata"]
            .iter()
            .any(|prefix| name.starts_with(prefix));
        if section.size() == 0 {
            return Ok(());
        } else if section.kind() == SectionKind::Text {
            self.read_code(section, name, contents)?;
        } else if name == ".maps" {
            self.read_maps(section.index(), &symbols())?;
        } else if name == "maps" {
            return Err(Refusal::new(
                "the object declares maps the legacy way, in section `maps`",
                "declare them with BTF, in `SEC(\".maps\")`",
            ));
        } else if is_data {
            let symbols = symbols();
            let offset_of = |name: &str| symbols.get(name).copied();
            let map = maps::section(&self.object.btf, &name, section.size(), contents, offset_of)?;
            let index = self.add_map(map)?;
            self.data.insert(section.index(), index);
        }
        Ok(())
    }

    fn add_map(&mut self, map: crate::MapDefinition) -> Result<usize, Refusal> {
        let maps = &mut self.object.maps;
        if maps.len() == MAX_MAPS {
            let cause = format!("the object has more than {MAX_MAPS} maps and data sections");
            return Err(Refusal::new(cause, "merge some, or split the program"));
        }
        if maps.iter().any(|other| other.name == map.name) {
            return Err(Refusal::malformed(format!(
                "two maps are named `{}`",
                map.name
            )));
        }
        if map.is(MapKind::Timers) && maps.iter().any(|other| other.is(MapKind::Timers)) {
            return Err(Refusal::new(
                "the object has two timer maps",
                "use one, with a range of keys for each purpose",
            ));
        }
        maps.push(map);
        Ok(maps.len() - 1)
    }

    fn read_maps(
        &mut self,
        section: SectionIndex,
        symbols: &HashMap<String, u64>,
    ) -> Result<(), Refusal> {
        let variables = self.object.btf.variables(".maps");
        if variables.is_empty() {
            return Err(Refusal::new(
                "the object declares maps, but has no BTF for them",
                "build it with `-g`",
            ));
        }
        for (name, id) in variables {
            let (map, values_at) = maps::declared(&self.object.btf, &name, id)?;
            let offset = *symbols
                .get(&name)
                .ok_or_else(|| Refusal::malformed(format!("map `{name}` has no symbol")))?;
            let values_at = values_at.filter(|_| map.is(MapKind::Programs));
            let index = self.add_map(map)?;
            self.declarations = Some(section);
            self.object.declared.insert(offset, index);
            self.program_arrays
                .extend(values_at.map(|at| (offset.saturating_add(at), index)));
        }
        Ok(())
    }

    fn read_code(
        &mut self,
        section: &ElfSection<'a, '_>,
        name: String,
        code: &'a [u8],
    ) -> Result<(), Refusal> {
        let index = self.object.sections.len();
        self.code.insert(section.index(), index);
        let role = role(&name)?;
        self.object.sections.push(Section {
            name,
            code,
            symbols: HashMap::new(),
        });
        let Some(role) = role else { return Ok(()) };
        let mut functions: Vec<_> = self
            .file
            .symbols()
            .filter(|symbol| symbol.section_index() == Some(section.index()))
            .filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.is_global())
            .take(MAX_ENTRIES + 1)
            .collect();
        functions.sort_by_key(ObjectSymbol::address);
        for symbol in functions {
            let name = name_of(symbol.name_bytes());
            let entries = &mut self.object.entries;
            let clashes = |other: &&Function| match (other.role, role) {
                (Role::Handler(first), Role::Handler(second)) => first == second,
                (first, second) => first != second,
            };
            if let Some(other) = entries.iter().find(clashes) {
                return Err(Refusal::new(
                    format!("`{}` and `{name}` cannot be in one object", other.name),
                    "an object holds either XDP programs, or one handler for each event",
                ));
            }
            if entries.len() == MAX_ENTRIES {
                return Err(Refusal::new(
                    format!("the object has more than {MAX_ENTRIES} programs"),
                    "split it",
                ));
            }
            let start = Place {
                section: index,
                slot: symbol.address() as usize / decode::SIZE,
            };
            entries.push(Function { name, role, start });
        }
        Ok(())
    }

    fn choose_main(&mut self, policy: &Policy) -> Result<(), Refusal> {
        let entries = &self.object.entries;
        if entries.is_empty() {
            return Err(Refusal::new(
                "the object holds no program",
                "mark a function that is not static with `SEC(\"xdp\")`, or with one of weft.h's \
                 `WEFT_ON_*`",
            ));
        }
        let Some(wanted) = &policy.function else {
            let arrays = self
                .object
                .maps
                .iter()
                .filter(|map| map.is(MapKind::Programs));
            let called: HashSet<_> = arrays
                .flat_map(|map| map.initial.chunks(8))
                .filter_map(|value| u32::read(value, 0))
                .collect();
            self.object.main = (0..entries.len())
                .find(|&entry| !called.contains(&(entry as u32 + 1)))
                .unwrap_or(0);
            return Ok(());
        };
        self.object.main = entries
            .iter()
            .position(|entry| entry.name == *wanted)
            .ok_or_else(|| {
                let names: Vec<_> = entries.iter().map(|entry| entry.name.as_str()).collect();
                Refusal::new(
                    format!("the object has no program `{wanted}`"),
                    format!("it has {}", names.join(", ")),
                )
            })?;
        Ok(())
    }

    fn relocate(&mut self, section: &ElfSection<'a, '_>) -> Result<(), Refusal> {
        let (code, data) = (
            self.code.get(&section.index()).copied(),
            self.data.get(&section.index()).copied(),
        );
        let is_maps = section.name_bytes() == Ok(b".maps");
        if code.is_none() && data.is_none() && !is_maps {
            return Ok(());
        }
        let corrupt = || Refusal::malformed("a relocation is corrupt");
        // Sections may overlap in the file, so a small file can list a great many.
        for (at, relocation) in section.relocations().take(MAX_OBJECT / 64) {
            let symbol = self.symbol(relocation.target()).ok_or_else(corrupt)?;
            if let Some(code) = code {
                self.object.sections[code]
                    .symbols
                    .insert(at as usize / decode::SIZE, symbol);
                continue;
            }
            let addend =
                u64::read(section.data().unwrap_or_default(), at as usize).ok_or_else(corrupt)?;
            match (data, symbol) {
                (Some(data), Symbol::Data { map, offset }) => {
                    let start = region::pointer(region::FIRST_MAP + map as u64, 0);
                    let pointer = start.wrapping_add(offset).wrapping_add(addend);
                    pointer
                        .write(&mut self.object.maps[data].initial, at as usize)
                        .ok_or_else(corrupt)?;
                }
                (None, Symbol::Code { section, offset }) => {
                    let slot = offset.wrapping_add(addend) as usize / decode::SIZE;
                    self.fill_program_array(at, Place { section, slot })
                        .ok_or_else(corrupt)?;
                }
                _ => {
                    return Err(Refusal::new(
                        "a variable starts out pointing to a function, a map or something \
                         undefined",
                        "only pointers to other variables can be stored",
                    ));
                }
            }
        }
        Ok(())
    }

    fn symbol(&self, target: RelocationTarget) -> Option<Symbol> {
        let RelocationTarget::Symbol(index) = target else {
            return None;
        };
        let symbol = self.file.symbol_by_index(index).ok()?;
        let offset = symbol.address();
        let defined = symbol.section_index().and_then(|section| {
            let code = || {
                self.code
                    .get(&section)
                    .map(|&section| Symbol::Code { section, offset })
            };
            let data = || {
                self.data
                    .get(&section)
                    .map(|&map| Symbol::Data { map, offset })
            };
            let map = || match symbol.kind() {
                _ if self.declarations != Some(section) => None,
                SymbolKind::Section => Some(Symbol::Declared),
                _ => self
                    .object
                    .declared
                    .get(&offset)
                    .map(|&map| Symbol::Map(map)),
            };
            code().or_else(data).or_else(map)
        });
        Some(defined.unwrap_or_else(|| Symbol::Undefined(name_of(symbol.name_bytes()))))
    }

    fn fill_program_array(&mut self, at: u64, start: Place) -> Option<()> {
        let &(first, map) = self
            .program_arrays
            .iter()
            .filter(|(first, _)| *first <= at)
            .max()?;
        let entry = self
            .object
            .entries
            .iter()
            .position(|entry| entry.start == start)?;
        let (map, index) = (&mut self.object.maps[map], (at - first) as usize / 8);
        (index < map.shape.max_entries as usize).then_some(())?;
        map.initial.resize(map.initial.len().max(8 * index + 8), 0);
        (entry as u32 + 1).write(&mut map.initial, 8 * index)
    }
}

/// What the functions of a code section are. Those of `.text` are only called.
fn role(section: &str) -> Result<Option<Role>, Refusal> {
    if let Some(event) = Event::ALL
        .into_iter()
        .find(|event| event.section() == section)
    {
        Ok(Some(Role::Handler(event)))
    } else if section.starts_with(".text") {
        Ok(None)
    } else if section.starts_with("xdp") {
        Ok(Some(Role::Function))
    } else {
        Err(Refusal::new(
            format!("section `{section}` holds a type of program that Weft does not run"),
            "use `SEC(\"xdp\")`, or one of weft.h's `WEFT_ON_*`",
        ))
    }
}
