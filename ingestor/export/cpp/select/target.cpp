// Targets, from a device's own facts or from its arch's name.
#include <unistd.h>

#include <algorithm>

#include "select/selection.h"

namespace ukd {

namespace {

bool takePrefix(std::string_view& text, std::string_view prefix) {
    return text.substr(0, prefix.size()) == prefix && (text.remove_prefix(prefix.size()), true);
}

bool isSpeltLikeArch(std::string_view arch) {
    const size_t digits = std::min(arch.find_first_not_of("0123456789", 3), arch.size()) - 3;
    if (takePrefix(arch, "sm_")) return digits == arch.size() && (digits == 2 || digits == 3);
    if (!takePrefix(arch, "gfx")) return arch == "cpu";
    const size_t size = std::min(arch.find_first_not_of("0123456789abcdef"), arch.size());
    if (size < 3 || size > 4 || digits + 1 < size) return false;
    arch.remove_prefix(size);
    if (!takePrefix(arch, ":sramecc+")) takePrefix(arch, ":sramecc-");
    return arch.empty() || arch == ":xnack+" || arch == ":xnack-";
}

std::string_view withoutFeatures(std::string_view arch) { return arch.substr(0, arch.find(':')); }

const core::KnownTarget& knownTarget(std::string_view arch) {
    for (const core::KnownTarget& known : core::knownTargets) {
        const std::string_view name = known.isPrefix ? arch.substr(0, known.name.size()) : withoutFeatures(arch);
        if (name == known.name && isSpeltLikeArch(arch)) return known;
    }
    throw Error("\"" + std::string(arch) + "\" is not cpu or an arch such as gfx942 or sm_90");
}

size_t archClassOf(const std::string& arch) {
    const int sm = arch[0] == 's' ? std::stoi(arch.substr(3)) : -1;
    const auto fits = [&](const core::ArchClass& each) {
        return each.name.empty() ? sm >= each.fromSm : each.name == withoutFeatures(arch);
    };
    return std::find_if(core::archClasses.begin(), core::archClasses.end(), fits) - core::archClasses.begin();
}

}  // namespace

Target::Target(DeviceFacts given) {
    using namespace core;
    const auto made = std::make_shared<Impl>();
    const DeviceFacts& facts = made->facts = std::move(given);
    made->known = &knownTarget(facts.arch), made->archClass = archClassOf(facts.arch);
    // Expressions read the arch without its features.
    Arena arena;
    const Text arch = intern(withoutFeatures(facts.arch), arena);
    made->arch = *arch;
    // The launch limits stay as the back end has them.
    Device& device = made->device = made->known->device;
    const auto fact = [](std::optional<int64_t> value) { return Int(value.value_or(0), value.has_value()); };
    device.arch = arch->isForeign ? &made->arch : arch;
    device.warp_size = Int(facts.warpSize), device.lds_size = Int(facts.ldsSize);
    device.cu_count = device.multi_processor_count = fact(facts.cuCount);
    device.total_global_mem = fact(facts.totalGlobalMem), device.pci_chip_id = fact(facts.pciChipId);
    device.memory_bus_width = fact(facts.memoryBusWidth), device.memory_clock_rate = fact(facts.memoryClockRate);
    const double bandwidth = 2e3 * device.memory_clock_rate.value * device.memory_bus_width.value / 8;
    device.peak_memory_bandwidth = Float(bandwidth, bandwidth != 0);
    impl = made;
}

Target Target::named(std::string_view arch) {
    const core::Device& device = knownTarget(arch).device;
    const auto fact = [](core::Int value) { return value.known ? std::optional(value.value) : std::nullopt; };
    const auto memory =
        arch == "cpu" ? sysconf(_SC_PAGE_SIZE) * sysconf(_SC_PHYS_PAGES) : fact(device.total_global_mem);
    return Target({std::string(arch), device.warp_size.value, device.lds_size.value, fact(device.cu_count), memory,
                   fact(device.memory_bus_width), fact(device.memory_clock_rate), fact(device.pci_chip_id)});
}

const DeviceFacts& Target::facts() const { return impl->facts; }

}  // namespace ukd
