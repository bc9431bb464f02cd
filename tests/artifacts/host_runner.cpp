// Runs model.h twice on ExecuTorch's runtime, in exactly the memory that the header asks for.
// A stand-in for the NPU reads each argument from stdin: a 0 and the input that it must get, or a 1 and an output.
#include <cstdio>
#include <cstring>
#include <vector>

#include <executorch/extension/data_loader/buffer_data_loader.h>
#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/executor/program.h>
#include <executorch/runtime/platform/runtime.h>

#include "model.h"

using namespace executorch::runtime;

struct StandIn final : BackendInterface {
    bool is_available() const override { return true; }
    Result<DelegateHandle*> init(BackendInitContext&, FreeableBuffer* blob, ArrayRef<CompileSpec>) const override {
        if (reinterpret_cast<uintptr_t>(blob->data()) % 16) return Error::InvalidProgram;
        return static_cast<DelegateHandle*>(blob);
    }
    Error execute(BackendExecutionContext& context, DelegateHandle*, Span<EValue*> args) const override {
        void* scratch = context.get_temp_allocator()->allocate(MODEL_SCRATCH_SIZE, 16);
        if (!scratch) return Error::MemoryAllocationFailed;
        memset(scratch, 0x55, MODEL_SCRATCH_SIZE);
        for (EValue* arg : args) {
            auto tensor = arg->toTensor();
            const bool is_output = getchar() == 1;
            std::vector<char> bytes(tensor.nbytes());
            if (fread(bytes.data(), 1, bytes.size(), stdin) != bytes.size()) return Error::EndOfMethod;
            if (is_output) memcpy(tensor.mutable_data_ptr(), bytes.data(), bytes.size());
            if (memcmp(tensor.const_data_ptr(), bytes.data(), bytes.size())) return Error::InvalidArgument;
        }
        return Error::Ok;
    }
};

alignas(16) static uint8_t planned[MODEL_PLANNED_SIZE], structures[MODEL_RUNTIME_SIZE], scratch[MODEL_SCRATCH_SIZE];

int main() {
    runtime_init();
    static StandIn npu;
    if (register_backend({"EthosUBackend", &npu}) != Error::Ok) return 1;
    memset(planned, 0x55, sizeof planned);

    executorch::extension::BufferDataLoader loader(model_pte, MODEL_PTE_SIZE);
    Result<Program> program = Program::load(&loader);
    MemoryAllocator method_allocator(sizeof structures, structures), temp_allocator(sizeof scratch, scratch);
    Span<uint8_t> buffer(planned, sizeof planned);
    HierarchicalAllocator planned_memory({&buffer, 1});
    MemoryManager memory(&method_allocator, &planned_memory, &temp_allocator);
    Result<Method> method = program->load_method("forward", &memory);
    if (!method.ok()) return 2;

    for (int call = 0; call < 2; call++) {
        EValue input = method->get_input(0);
        memcpy(input.toTensor().mutable_data_ptr(), model_input0_test, MODEL_INPUT0_SIZE);
        if (method->set_input(input, 0) != Error::Ok || method->execute() != Error::Ok) return 3;
        auto* output = method->get_output(0).toTensor().const_data_ptr<model_output0_t>();
        printf("%d %g\n", !memcmp(output, model_output0_test, MODEL_OUTPUT0_SIZE), double(output[0]));
    }
}
